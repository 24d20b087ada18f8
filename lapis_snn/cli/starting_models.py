"""Where `train` starts: a new model, a saved QNN or a pretrained model, each with its recipe."""

import argparse
import dataclasses
from typing import Any, NamedTuple

from torch import nn

from lapis_snn import load
from lapis_snn.cli.input_range import check_split, input_layer
from lapis_snn.cli.options import folder_options, split_for
from lapis_snn.converters import load_pretrained
from lapis_snn.converters.frontend.pretrained import names_pretrained
from lapis_snn.datasets import Split, load_split
from lapis_snn.datasets.model_data import is_for_streams
from lapis_snn.functional.coding import check_window
from lapis_snn.graph.network import check_not_frozen
from lapis_snn.models import LapisViT, lapis_vit
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.nn.synapses import check_weight_bits
from lapis_snn.storage import container
from lapis_snn.training import RECIPES, Recipe
from lapis_snn.training.heads import Classifier

_OF_A_NEW_MODEL = ("model", "patch", "frames", "encoding", "frame_ms", "input_ms", "memory_ms")
_OF_A_CONVERSION = ("window", "weight_bits", "normalize", "image_size")
_OF_A_FLOAT_MODEL = (
    *("float_epochs", "float_learning_rate", "float_samples"),
    *("quantized_samples", "distillation"),
)


class Start(NamedTuple):
    """``split`` holds the training samples, and ``origin`` names the first weights."""

    model: Any
    split: Split
    recipe: Recipe
    origin: str | None


def start_of(args: argparse.Namespace) -> Start:
    if args.start and names_pretrained(args.start):
        return _pretrained_model(args)
    _refuse(args, _OF_A_FLOAT_MODEL, "is for a float model, named as --from hf:NAME or timm:NAME")
    if args.start:
        return _saved_model(args)
    if (args.recipe or "").endswith("pretrained"):
        raise ValueError(
            f"the recipe {args.recipe} needs a model to start from, such as "
            "--from hf:facebook/dinov2-small"
        )
    recipe = _recipe(args, RECIPES[args.data if args.frame_ms is None else "stream"])
    return Start(*new_model(args.data, args.root, recipe, **folder_options(args)), recipe, None)


def new_model(
    data: str, root: str | None, recipe: Recipe, **options: Any
) -> tuple[LapisViT, Split]:
    """The recipe's untrained model, and the training part. ``options`` go to `load_split`."""
    split = load_split(
        data,
        root,
        train=True,
        image_size=recipe.image_size,
        frames=recipe.frames,
        encoding=recipe.encoding,
        window=recipe.window,
        frame_ms=recipe.frame_ms,
        input_ms=recipe.input_ms,
        memory_ms=recipe.memory_ms,
        **options,
    )
    model = lapis_vit(
        recipe.model,
        image_size=split.shape[1:],
        channels=split.shape[0],
        classes=len(split.classes),
        window=recipe.window,
        weight_bits=recipe.weight_bits,
        patch=recipe.patch,
        normalize=recipe.normalize,
    )
    # The input's first scale, 1 / window, gives first-spike codes back exactly.
    model.input.calibrated = recipe.encoding == "first-spike"
    model.class_names, model.preprocessing = split.classes, split.preprocessing
    return model, split


def _saved_model(args: argparse.Namespace) -> Start:
    _refuse(args, (*_OF_A_NEW_MODEL, *_OF_A_CONVERSION), f"is fixed by {args.start}; leave it out")
    model = load(args.start)
    check_not_frozen(model, f"--from takes a QNN that train or quantize made, not {args.start}")
    origin, split = _origin(model), split_for(model, args, train=True)
    # Any other input's range follows the training data.
    if input_layer(model).calibrated:
        check_split(model, split)
    if split.drawn == "name" and model.trained_on:
        model.trained_on = dataclasses.replace(model.trained_on, by_position=False)
    model.preprocessing = split.preprocessing or model.preprocessing
    if isinstance(model, QuantizedNetwork):
        return Start(model, split, _recipe(args, _for_trained_weights(args.data)), origin)
    # As in evaluate, a model without names fits any set with as many classes.
    unnamed = model.class_names is None and model.architecture.classes == len(split.classes)
    if not unnamed and model.class_names != split.classes:
        model.replace_head(len(split.classes))
    model.class_names = split.classes
    default = RECIPES["stream" if is_for_streams(model) else args.data]
    return Start(model, split, _recipe(args, default), origin)


def _pretrained_model(args: argparse.Namespace) -> Start:
    _refuse(args, _OF_A_NEW_MODEL, f"is fixed by {args.start}; leave it out")
    recipe = _recipe(args, _for_trained_weights(args.data))
    check_window(recipe.window)
    check_weight_bits(recipe.weight_bits)
    backbone = load_pretrained(args.start)
    origin, model = _origin(backbone), Classifier(backbone, recipe.image_size)
    split = split_for(model, args, train=True)
    model.add_head(split.classes)
    return Start(model, split, recipe, origin)


def _for_trained_weights(data: str) -> Recipe:
    """The rates of a data set's own recipe would wipe out what a converted model has learned."""
    own = RECIPES[data]
    general = dataclasses.replace(RECIPES["pretrained"], flip=own.flip, shift=own.shift)
    return RECIPES.get(f"{data}-pretrained", general)


def _recipe(args: argparse.Namespace, default: Recipe) -> Recipe:
    changes = {field.name: getattr(args, field.name) for field in dataclasses.fields(Recipe)}
    changes = {name: value for name, value in changes.items() if value is not None}
    return dataclasses.replace(RECIPES[args.recipe] if args.recipe else default, **changes)


def _refuse(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    if given := [name for name in names if getattr(args, name) is not None]:
        raise ValueError(f"--{given[0].replace('_', '-')} {reason}")


def _origin(model: nn.Module) -> str:
    checksum = container.checksum("", dict(model.named_parameters()))
    return f"--from a model with the checksum {checksum}"
