"""Name the class of each image or recording."""

import argparse
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from lapis_snn import load, plot
from lapis_snn.cli.input_range import check_samples
from lapis_snn.cli.options import (
    Result,
    add_recording_arguments,
    check_output,
    image_shape,
    on_device,
    recording_options,
)
from lapis_snn.common.files import as_path
from lapis_snn.common.text import printable
from lapis_snn.converters.freeze import as_frozen
from lapis_snn.datasets import EventPreprocessing, read_events, read_image
from lapis_snn.datasets.events.arrays import Events
from lapis_snn.datasets.events.event_preprocessing import check_has_times
from lapis_snn.datasets.model_data import is_for_streams
from lapis_snn.graph.runner import SpikingNetwork
from lapis_snn.hosts.running import device_of
from lapis_snn.streaming import Stream, overall_logits
from lapis_snn.training.evaluation import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model, or a shipped one's name")
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="PNG, JPEG and the like, or a recording"
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="draw the first image's spikes and attention, or a stream's decisions",
    )
    add_recording_arguments(parser)


@torch.no_grad()
def run(args: argparse.Namespace) -> Result:
    if args.plot:
        check_output(str(plot.check_picture_path(args.plot)), args.model, *args.images)
    model: Any = on_device(load(args.model), args.device)
    read = _reader(model, args)
    if is_for_streams(model):
        model.preprocessing = read
        return _follow(model, args)
    kind = "events" if isinstance(model.preprocessing, EventPreprocessing) else "images"
    predictions = []
    for image in progress_bar(args.images, "predict"):
        check_samples(model, x := read(image)[None], kind)
        (logits,) = model(x.to(device_of(model)))
        predictions.append({"image": image} | _answer(model, logits, args))
    if args.plot:
        snn = SpikingNetwork.of(as_frozen(model))
        plot.write(plot.spikes_and_attention(snn, read(args.images[0])), args.plot)
    return Result({"predictions": predictions}, "\n".join(map(_line, predictions)))


def _follow(model: Any, args: argparse.Namespace) -> Result:
    """Play each recording to a stream. Of a single one, also tell when the decision changes."""
    predictions: list[dict[str, Any]] = []
    for name in progress_bar(args.images, "predict"):
        events, stream = _events_of(as_path(name), model.preprocessing), Stream(model)
        placed = model.preprocessing._placed(events.copy())
        check_samples(model, model.preprocessing._clock.busiest_input(placed)[None], "events")
        decisions = stream.feed(events) + stream.flush()
        each = [{"time": x.time} | _answer(model, x.logits, args) for x in decisions]
        whole = _answer(model, overall_logits(decisions), args)
        if not predictions:
            first = events, decisions
        predictions.append({"image": name} | whole | {"decisions": each})
    if args.plot:
        plot.write(plot.timeline(model, *first), args.plot)
    lines = list(map(_line, predictions))
    if len(predictions) == 1:
        for name, run in itertools.groupby(each, lambda x: x["class"]):
            since = (next(run)["time"] - int(events["t"][0])) / 1e6
            lines.append(f"  from {since:.3f} s: {printable(name)}")
    return Result({"predictions": predictions}, "\n".join(lines))


def _events_of(path: Path, preprocessing: EventPreprocessing) -> Events:
    check_has_times(path)
    events = read_events(path, preprocessing.time_unit, camera=preprocessing.camera)
    if not len(events):
        raise ValueError(f"{path} holds no events, so there is nothing to decide on")
    return preprocessing._playable(events, path)


def _answer(model: Any, logits: torch.Tensor, args: argparse.Namespace) -> dict[str, Any]:
    if logits.dim() != 1 or logits.isnan().any():
        raise ValueError(f"{args.model} gives no class scores: its output is NaN or not a vector")
    label, names = int(logits.argmax()), model.class_names
    shares = logits if model.signature.softmax == "softmax" else logits.softmax(0)
    name = names[label] if names else str(label)
    return {"class": name, "label": label, "probability": shares[label].item()}


def _line(found: dict[str, Any]) -> str:
    return printable(f"{found['image']}: {found['class']} ({found['probability']:.0%})")


def _reader(model: Any, args: argparse.Namespace) -> Callable[[str], torch.Tensor]:
    shape = image_shape(model)
    given = {name: value for name, value in recording_options(args).items() if value}
    if isinstance(model.preprocessing, EventPreprocessing):
        return replace(model.preprocessing, **given)
    # Two channels a frame.
    if shape[0] % 2 == 0:
        raise ValueError(
            f"{args.model} does not say how a recording becomes its input; save it again with "
            "preprocessing=EventPreprocessing(...), or score a folder with evaluate"
        )
    if given:
        raise ValueError("--time-unit, --camera and --sensor are for a model of recordings")
    return model.preprocessing or functools.partial(read_image, shape=shape)
