"""Name the class of each image or recording."""

import argparse
import functools

import torch

from lapis_snn import load, plot
from lapis_snn.cli.input_range import check_samples
from lapis_snn.cli.options import (
    Result,
    check_output,
    image_shape,
    on_device,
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


@torch.no_grad()
def run(args: argparse.Namespace) -> Result:
    if args.plot:
        check_output(str(plot.check_picture_path(args.plot)), args.model, *args.images)
    model = on_device(load(args.model), args.device)
    shape, names = image_shape(model), getattr(model, "class_names", None)
    kind = "events" if isinstance(model.preprocessing, EventPreprocessing) else "images"
    read = getattr(model, "preprocessing", None) or functools.partial(read_image, shape=shape)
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
