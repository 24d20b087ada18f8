"""What the commands share: options, the data that fits a model, and the form of a result."""

import argparse
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from lapis_snn.cli.class_names import find_labels
from lapis_snn.cli.input_range import input_layer
from lapis_snn.common.files import as_path, check_writable
from lapis_snn.datasets import NAMES, EventPreprocessing, Preprocessing, Split, load_split
from lapis_snn.datasets.events.arrays import LARGEST_SENSOR, NANOSECONDS
from lapis_snn.datasets.events.frames_split import EVENT_SETS
from lapis_snn.datasets.events.own_recordings import usual_size
from lapis_snn.datasets.folder_layout import LAYOUTS
from lapis_snn.datasets.listing import subfolders
from lapis_snn.datasets.loading import EVENT_NAMES
from lapis_snn.graph import IntegerNetwork, SpikingNetwork
from lapis_snn.hosts.running import device_of
from lapis_snn.training import processes
from lapis_snn.training.evaluation import Part, take

logger = logging.getLogger(__name__)


class Result(NamedTuple):
    """``figures`` is printed with ``--json``, and ``text`` without."""

    figures: dict[str, Any]
    text: str
    failed: bool = False


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=_seed, default=0, help="of all random numbers (default: 0)")
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default), cuda, ...")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument(
        "--force", action="store_true", help="replace files that lapis-snn did not write"
    )


def add_data_arguments(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--data", choices=NAMES, required=required, help="the data set")
    parser.add_argument("--root", metavar="DIR", help="the set's own folder, or its parent")
    parser.add_argument(
        "--layout",
        choices=LAYOUTS,
        default="auto",
        help="a folder's subfolders are its classes: test on a fifth (classes), on all (test), "
        "or on the fifth that earlier releases held out (every-fifth)",
    )
    add_recording_arguments(parser)
    parser.add_argument("--limit", type=positive, metavar="N", help="use only N samples")
    parser.add_argument(
        "--workers", type=whole, default=0, metavar="N", help="processes that load samples"
    )


def add_recording_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--time-unit", choices=NANOSECONDS, help="of recordings that name none")
    parser.add_argument("--camera", metavar="NAME", help="in recordings of several, such as left")
    parser.add_argument(
        "--sensor",
        type=_sensor,
        metavar="WxH",
        help="of recordings (default: the model's, or the smallest that holds all events)",
    )


def folder_options(args: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `load_split` that say how to read a user's own folder."""
    return {"layout": args.layout} | recording_options(args)


def recording_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"time_unit": args.time_unit, "camera": args.camera, "sensor_size": args.sensor}


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, got {text!r}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, got {text!r}")
    return int(text)


def _sensor(text: str) -> tuple[int, int, int]:
    sides = text.lower().split("x")
    if len(sides) != 2 or not all(x.isdecimal() and 0 < int(x) <= LARGEST_SENSOR[0] for x in sides):
        raise argparse.ArgumentTypeError(f"must be a width x height, such as 346x260; got {text!r}")
    return int(sides[0]), int(sides[1]), 2


def _seed(text: str) -> int:
    if whole(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"must be below 2^63, got {text}")
    return int(text)


def _device(text: str) -> torch.device:
    try:
        device = processes.own_device(torch.device(text))
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).splitlines()[0].split(". ")[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {text!r} ({cause}); try cpu") from error
    return device


def check_output(path: str, *sources: str | None) -> Path:
    """Refuse an output that cannot be written, or that would replace what it is made from."""
    target = check_writable(path)
    for source in (as_path(source) for source in sources if source):
        if target.exists() and source.exists() and target.samefile(source):
            raise ValueError(
                f"{target} is also the input, which would be lost; choose another name"
            )
    return target


def on_device(model: nn.Module, device: torch.device) -> nn.Module:
    """Frozen networks add in float64, which Apple's GPUs lack; there they stay on the CPU."""
    frozen = isinstance(model, IntegerNetwork | SpikingNetwork)
    return model if frozen and device.type == "mps" else model.to(device)


def image_shape(model: nn.Module) -> tuple[int, int, int]:
    """``(channels, height, width)`` of a saved model's input."""
    shape = input_layer(model).shape
    if len(shape) != 3:
        raise ValueError(
            f"the model takes samples shaped {list(shape)}, not images; run it in Python"
        )
    return shape[0], shape[1], shape[2]


def split_for(
    model: nn.Module, args: argparse.Namespace, *, train: bool, layout: str | None = None
) -> Split:
    """The data that ``args`` name, in the shape that ``model`` takes."""
    split = _loaded(model, args, train, layout)
    names = getattr(model, "class_names", None) or split.classes
    if split.drawn != "name" or not set(split.classes) <= set(names):
        return split
    samples = getattr(model, "trained_on", None)
    if samples is None and args.command == "evaluate":
        logger.warning(
            "warning: the model has no record of its training samples; unless it was trained on "
            "other data, or on load_split's training part, the score flatters it"
        )
    if samples is None or not samples.by_position:
        return split
    logger.warning(
        "warning: the model was trained with the split of an earlier release, so every fifth file "
        "of a class is held out instead; if it was trained on this folder and a file has since "
        "come, gone or been renamed, train it again"
    )
    return _loaded(model, args, train, "every-fifth")


def _loaded(model: Any, args: argparse.Namespace, train: bool, layout: str | None) -> Split:
    options: Any = folder_options(args) | {"train": train, "layout": layout or args.layout}
    if preprocessing := model.preprocessing:
        # Training adapts a model to a published set's camera, which needs no measuring.
        if train and args.data in EVENT_SETS and isinstance(preprocessing, EventPreprocessing):
            event_set = EVENT_SETS[args.data]
            cut_out = event_set.cut_out and not preprocessing.frame_ms
            preprocessing = replace(
                preprocessing, sensor_size=event_set.sensor_size, cut_out=cut_out
            )
        return load_split(args.data, args.root, preprocessing=preprocessing, **options)
    channels, height, width = image_shape(model)
    split = load_split(
        args.data,
        args.root,
        image_size=(height, width),
        channels=channels,
        frames=max(1, channels // 2),
        encoding="first-spike" if _takes_first_spikes(model, args.data) else "frames",
        window=input_layer(model).window,
        **options,
    )
    if args.data == "recordings" and not args.sensor:
        _check_guessed_sensor(split, train)
    return split


def _check_guessed_sensor(split: Split, train: bool) -> None:
    """A guess is good enough to train on, or if training would have made this input of it."""
    width, height, _ = sensor_size = split.preprocessing.sensor_size
    if not train and split.shape[1:] not in ((height, width), usual_size(sensor_size)):
        raise ValueError(
            "the model's file does not say which sensor it was trained on; name it with --sensor, "
            f"such as --sensor {width}x{height}, the smallest that holds these recordings"
        )
    logger.warning(
        "warning: the model's file names no sensor, so it is taken to have %d x %d pixels; "
        "if the model was trained on another, pass --sensor",
        *(width, height),
    )


def _takes_first_spikes(model: nn.Module, data: str) -> bool:
    """Counts give an input a scale of at least 1, and first-spike codes one of 1 / window."""
    layer = input_layer(model)
    if data not in EVENT_NAMES or layer.shape[0] != 2 or not getattr(layer, "calibrated", True):
        return False
    return math.isclose(torch.as_tensor(layer.step).max().item() * layer.window, 1, rel_tol=1e-4)


def held_out_split(model: nn.Module, args: argparse.Namespace) -> Split:
    """The test samples that ``args`` name, labelled as ``model`` numbers its classes."""
    names = getattr(model, "class_names", None)
    split = split_for(model, args, train=False, layout="test" if _is_unseen(model, args) else None)
    if names is None:
        logits = model(torch.zeros(1, *split.shape, device=device_of(model))).shape[1:]
        if logits != (len(split.classes),):
            raise ValueError(
                f"the model gives {list(logits)} logits, but {args.data} has "
                f"{len(split.classes)} classes; choose data and a model that fit each other"
            )
    elif names != split.classes:
        labels: list[Any] = [names.index(x) if x in names else None for x in split.classes]
        if args.data == "folder":
            labels = find_labels(split.classes, names)
        if unknown := [x for x, label in zip(split.classes, labels, strict=True) if label is None]:
            raise ValueError(
                f"the model does not know the class {unknown[0]!r} of {args.data} (its own "
                f"begin {', '.join(names[:3])}); choose data and a model that fit each other"
            )
        split = Part(split, torch.arange(len(split)))
        split.labels = torch.tensor(labels)[split.labels]
        split.classes = names
    return take(split, args.limit) if args.limit else split


def _is_unseen(model: nn.Module, args: argparse.Namespace) -> bool:
    """Whether a folder holds classes of a pretrained model under other names than its own.

    Then the model was not trained on that folder, and no fifth of it needs to be held out.
    """
    names = getattr(model, "class_names", None)
    if not (names and isinstance(model.preprocessing, Preprocessing) and args.root):
        return False
    if args.data != "folder" or args.layout != "auto":
        return False
    folders = [folder.name for folder in subfolders(as_path(args.root))]
    return bool(folders) and set(folders) != set(names) and None not in find_labels(folders, names)
