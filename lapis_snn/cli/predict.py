"""Name the class of each image or recording."""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace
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
from lapis_snn.common.text import printable
from lapis_snn.converters.freeze import as_frozen
from lapis_snn.datasets import EventPreprocessing, read_image
from lapis_snn.graph.runner import SpikingNetwork
from lapis_snn.hosts.running import device_of
from lapis_snn.training.evaluation import progress_bar


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model, or a shipped one's name")
    parser.add_argument(
        "images", nargs="+", metavar="IMAGE", help="PNG, JPEG and the like, or a recording"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw the first image's spikes and attention"
    )
    add_recording_arguments(parser)


@torch.no_grad()
def run(args: argparse.Namespace) -> Result:
    if args.plot:
        check_output(str(plot.check_picture_path(args.plot)), args.model, *args.images)
    model = on_device(load(args.model), args.device)
    read, names = _reader(model, args), getattr(model, "class_names", None)
    kind = "events" if isinstance(model.preprocessing, EventPreprocessing) else "images"
    predictions = []
    for image in progress_bar(args.images, "predict"):
        check_samples(model, x := read(image)[None], kind)
        (logits,) = model(x.to(device_of(model)))
        if logits.dim() != 1 or logits.isnan().any():
            raise ValueError(
                f"{args.model} gives no class scores: its output is NaN or not a vector"
            )
        label = int(logits.argmax())
        shares = logits if model.signature.softmax == "softmax" else logits.softmax(0)
        predictions.append(
            {
                "image": image,
                "class": names[label] if names else str(label),
                "label": label,
                "probability": shares[label].item(),
            }
        )
    if args.plot:
        snn = SpikingNetwork.of(as_frozen(model))
        plot.write(plot.spikes_and_attention(snn, read(args.images[0])), args.plot)
    lines = [printable(f"{x['image']}: {x['class']} ({x['probability']:.0%})") for x in predictions]
    return Result({"predictions": predictions}, "\n".join(lines))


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
