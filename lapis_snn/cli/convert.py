"""Convert a pretrained model or a saved QNN to a one-spike network, and say what that lost."""

import argparse
import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lapis_snn import load, save
from lapis_snn.cli.input_range import check_split
from lapis_snn.cli.options import (
    Result,
    add_data_arguments,
    check_output,
    held_out_split,
    on_device,
    positive,
)
from lapis_snn.common.files import as_path
from lapis_snn.common.text import printable
from lapis_snn.converters import compare, freeze, load_pretrained, quantize, to_snn, verify
from lapis_snn.converters.freeze import as_frozen
from lapis_snn.converters.frontend.pretrained import names_pretrained
from lapis_snn.converters.passes.dead_zones import check_sparsity
from lapis_snn.converters.passes.report_loss import better_settings, either, unreported
from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets.folder import images_below
from lapis_snn.datasets.images import common_whites, sole_white
from lapis_snn.functional.attention import NORMALIZATIONS
from lapis_snn.functional.coding import MAX_SIGNED_WINDOW, MAX_WINDOW, check_window
from lapis_snn.graph import IntegerNetwork
from lapis_snn.graph.network import FrozenNetwork
from lapis_snn.nn.synapses import check_weight_bits
from lapis_snn.training import RECIPES, Recipe, distill
from lapis_snn.training.augmentation import augment
from lapis_snn.training.evaluation import batches, progress_bar

# Shorter windows cost a pretrained model several points, and 256 levels hold a photograph whole.
_DEFAULTS = {"window": 63, "input_window": MAX_WINDOW, "attention": "lapis", "normalize": "exact"}
_FEWEST_IMAGES, _MOST_CALIBRATING, _MOST_COMPARED, _VERIFIED = 8, 512, 64, 8
_BATCH = 8
_OF_DISTILLING = ("via", "spike_penalty", "amp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="hf:NAME, timm:NAME, a folder of either, or a saved QNN or integer network",
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="where to save the SNN")
    parser.add_argument(
        "--weight-bits", type=positive, metavar="N", help="2 to 8 (default: as trained, or 8)"
    )
    parser.add_argument("--target", choices=("loihi",), help="keep to the chip's stock neurons")
    add_data_arguments(parser, required=False)
    group = parser.add_argument_group("a pretrained model")
    group.add_argument("--calibrate", metavar="PHOTOS", help="any folder of images; no labels")
    group.add_argument("--window", type=positive, metavar="N", help="steps a layer (default: 63)")
    group.add_argument("--input-window", type=positive, metavar="N", help="(default: 255)")
    group.add_argument("--attention", choices=("lapis", "dot"), help="(default: lapis)")
    group.add_argument("--normalize", choices=NORMALIZATIONS, help="of attention (default: exact)")
    group.add_argument(
        "--sparsity", type=float, metavar="X", help="the share of inputs that stay silent, as 0.55"
    )
    group.add_argument(
        "--unsigned", action="store_true", help="no OFF lines; most neurons then fire"
    )
    group.add_argument("--save-qnn", metavar="FILE", help="also save the QNN, to fine-tune it")
    group.add_argument(
        "--distill", type=positive, metavar="EPOCHS", help="train against the float model"
    )
    group.add_argument(
        "--via", type=positive, nargs="+", metavar="N", help="longer windows to distill at first"
    )
    group.add_argument("--spike-penalty", type=float, metavar="X", help="of --distill, such as 1")
    group.add_argument("--amp", action="store_true", help="of --distill: mixed precision")


def run(args: argparse.Namespace) -> Result:
    out = check_output(args.out, args.model)
    if not args.data and (args.root or args.limit):
        raise ValueError("--root and --limit choose the data to verify on; name it with --data")
    if names_pretrained(args.model):
        reference, frozen, unseen, better = _from_pretrained(args)
    else:
        reference, frozen, unseen, better = *_from_saved(args), [], []
    integer_net, snn = IntegerNetwork.of(frozen), to_snn(frozen)

    figures: dict[str, Any] = {"out": str(out), "window": snn.window}
    lines = []
    if args.data or unseen:
        for network in (reference, integer_net, snn):
            on_device(network, args.device)
        split = held_out_split(snn, args) if args.data else None
        if split is not None:
            check_split(snn, split)

        def samples(title: str, most: int | None = None) -> Iterable[Any]:
            if split is not None:
                return batches(split, workers=args.workers, title=title)
            return progress_bar(unseen[:most], title)

        if reference is not integer_net:
            lost = compare(reference, integer_net, samples("compare"))
            figures |= {
                "agreement": lost.agreement,
                "error": lost.error,
                "worst_layer": lost.worst_layer,
            }
            worst = f" Most is lost in {printable(lost.worst_layer)}." * bool(lost.worst_layer)
            lines.append(f"against the {'float model' if unseen else 'QNN'}: {lost.summary}{worst}")
            if better:
                figures["advice"] = better
                lines.append(f"to come nearer to it, try {either(better)}")
                if lost.lost_much:
                    warnings.warn(f"quantize lost much: {lost.summary}", stacklevel=1)
        found = verify(integer_net, snn, samples("verify", _VERIFIED))
        figures |= {"mismatches": found.mismatches, "samples": found.samples}
        if not found:
            figures |= {"out": None, "first_layer": found.first_layer}
            return Result(figures, f"nothing was saved: {found}", failed=True)
        lines.append(f"the SNN against its integer network: {found}")
    save(snn, out)
    lines.append(f"saved {out}, an SNN with a window of {snn.window} steps")
    return Result(figures, "\n".join(lines))


def _from_saved(args: argparse.Namespace) -> tuple[nn.Module, FrozenNetwork]:
    names = (
        *_DEFAULTS,
        "calibrate",
        "sparsity",
        "unsigned",
        "save_qnn",
        "distill",
        *_OF_DISTILLING,
    )
    if given := [name for name in names if getattr(args, name)]:
        raise ValueError(
            f"--{given[0].replace('_', '-')} is for a pretrained model, which {args.model} is not; "
            "name one as hf:NAME or timm:NAME, or give the folder that holds its config.json"
        )
    model = load(args.model)
    return model, as_frozen(model, weight_bits=args.weight_bits, target=args.target)


def _from_pretrained(
    args: argparse.Namespace,
) -> tuple[nn.Module, FrozenNetwork, list[Tensor], list[str]]:
    """The float model, its integer network, unseen images, and options that would lose less."""
    settings: Any = {name: getattr(args, name) or default for name, default in _DEFAULTS.items()}
    check_window(settings["window"])
    check_window(settings["input_window"])
    check_weight_bits(bits := args.weight_bits or 8)
    check_sparsity(args.sparsity)
    if not args.distill and (given := [name for name in _OF_DISTILLING if getattr(args, name)]):
        raise ValueError(f"--{given[0].replace('_', '-')} is about distillation; add --distill 1")
    windows = [*(args.via or []), settings["window"]]
    if windows != sorted(windows, reverse=True):
        raise ValueError(f"--via must fall to the window, {windows[-1]}; got {args.via}")
    check_window(windows[0])
    # A recipe checks its settings.
    penalty = Recipe(spike_penalty=args.spike_penalty or 0.0).spike_penalty
    settings["window"] = windows[0]
    if args.save_qnn and check_output(args.save_qnn).resolve() == as_path(args.out).resolve():
        raise ValueError("--save-qnn and --out name the same file; give each its own")
    if not args.calibrate:
        raise ValueError(
            "a pretrained model needs --calibrate, with any folder of images like yours"
        )
    paths = images_below(as_path(args.calibrate))
    if len(paths) < _FEWEST_IMAGES:
        raise ValueError(
            f"{args.calibrate} holds {len(paths)} images, but calibration needs at least "
            f"{_FEWEST_IMAGES}, and does best with 100 or more; add images like those it will see"
        )
    held_out = set(spread(len(paths), min(_MOST_COMPARED, len(paths) // 4)).tolist())
    rest = [path for at, path in enumerate(paths) if at not in held_out]
    calibrating = [rest[at] for at in spread(len(rest), _MOST_CALIBRATING)]

    model: Any = load_pretrained(args.model).to(args.device)
    model.preprocessing = replace(model.preprocessing, white=sole_white(common_whites(paths)))
    unseen = [model.preprocessing(paths[at])[None] for at in sorted(held_out)]
    if args.data:
        # Data that does not fit is refused before the long work.
        held_out_split(model, args)
    images = (
        torch.stack([model.preprocessing(path) for path in calibrating[at : at + _BATCH]])
        for at in progress_bar(range(0, len(calibrating), _BATCH), "read")
    )
    if args.sparsity and not args.unsigned:
        # Also before distillation, since a longer window cannot be signed.
        settings["input_window"] = min(settings["input_window"], MAX_SIGNED_WINDOW)
    # Distillation reaches the sparsity by itself, and gradually.
    settings |= {"signed": not args.unsigned, "sparsity": None if args.distill else args.sparsity}
    with unreported():
        qnn = quantize(model, images, weight_bits=bits, **settings)
    if args.distill:
        shown = augmented_images(rest, model.preprocessing, args.seed)
        aims: Any = {"windows": windows, "sparsity": args.sparsity, "spike_penalty": penalty}
        qnn = distill(qnn, model, shown, epochs=args.distill, amp=args.amp, progress=True, **aims)
    if args.save_qnn:
        save(qnn, args.save_qnn)
    better = [f"--{key.replace('_', '-')} {x}" for key, x in better_settings(qnn).items()]
    better.append(f"--distill {2 * (args.distill or 1)}")
    return model, freeze(qnn, target=args.target), unseen, better


def augmented_images(paths: Any, preprocessing: Any, seed: int) -> Iterable[Tensor]:
    """Batches in which each epoch shows the images in another order, and from another view."""
    random, recipe = np.random.default_rng(seed), replace(RECIPES["pretrained"], zoom=1.5)

    def read(chosen: list[Path]) -> Tensor:
        return augment(torch.stack(list(map(preprocessing, chosen))), recipe, random, events=False)

    return DataLoader(paths, _BATCH, shuffle=True, collate_fn=read)
