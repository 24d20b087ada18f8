"""`tiny` on CIFAR-10 with other kinds of attention and fewer weight bits, on the default recipe.

    python -m benchmarks.studies.ablation --root data --folder runs lapis dot none

Only the score between two tokens changes: q, k and v are codes in every variant, and each has a
learned temperature a head. With one seed, all start from the same weights and see the same batches.
The stem is one patch embedding, because `tiny`'s own convolutions leave attention little to do.
"""

import argparse
import dataclasses
import itertools
import logging
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from lapis_snn.converters import freeze, to_snn
from lapis_snn.datasets import Split, load_split
from lapis_snn.models import LapisViT, lapis_vit
from lapis_snn.nn import LapisAttention
from lapis_snn.training import RECIPES, evaluate, train

# How much one channel's share of each distance varies between fresh codes, against |q - k|'s.
# Dividing by it lets every variant start as sharp as Lapis does.
SQUARED_SPREAD = 7.7
HAMMING_SPREAD = 0.165


class Gaussian(LapisAttention):
    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        return (self._scores(q, k) / self.tau[:, None, None]).softmax(3) @ v

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        # |q|^2 is the same along a row, so softmax ignores it.
        return (2 * q @ k.mT - k.square().sum(3)[:, :, None]) / SQUARED_SPREAD


class Hamming(Gaussian):
    """Counts channels whose codes differ. That has no gradient, so it borrows the Gaussian's."""

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        q_hot, k_hot = (one_hot(x.long(), self.window + 1).flatten(3).float() for x in (q, k))
        smooth = super()._scores(q, k)
        return q_hot @ k_hot.mT / HAMMING_SPREAD + (smooth - smooth.detach())


class Variant(NamedTuple):
    """Arguments of `lapis_vit`, and a class for a distance that has no spiking form."""

    attention: str = "lapis"
    normalize: str = "pow2"
    weight_bits: int = 8
    distance: type[LapisAttention] | None = None


VARIANTS = {
    "lapis": Variant(),
    "exact": Variant(normalize="exact"),
    "6-bit": Variant(weight_bits=6),
    "4-bit": Variant(weight_bits=4),
    "dot": Variant("dot", normalize="exact"),
    "gaussian": Variant(distance=Gaussian),
    "hamming": Variant(distance=Hamming),
    "none": Variant("none"),
}


def build(variant: Variant, split: Split, seed: int, convolutions: bool = False) -> LapisViT:
    plan = lapis_vit(
        "tiny",
        image_size=split.shape[1:],
        channels=split.shape[0],
        classes=len(split.classes),
        weight_bits=variant.weight_bits,
        normalize=variant.normalize,
        attention=variant.attention,
    ).architecture
    torch.manual_seed(seed)
    model = LapisViT(plan if convolutions else dataclasses.replace(plan, stage_depth=0))
    if variant.distance:
        for block in model.blocks:
            block.attention.__class__ = variant.distance
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="+", choices=VARIANTS)
    parser.add_argument("--data", choices=("cifar10", "digits"), default="cifar10")
    parser.add_argument("--root")
    parser.add_argument("--folder", type=Path, required=True, help="for checkpoints")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--convolutions", action="store_true", help="keep the stem of `tiny`")
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    args.folder.mkdir(exist_ok=True)
    split, test = (load_split(args.data, args.root, train=part) for part in (True, False))
    stem = "convolutions" if args.convolutions else "patches"

    for name, seed in itertools.product(args.variants, args.seeds):
        model = build(VARIANTS[name], split, seed, args.convolutions)
        checkpoint = args.folder / f"{args.data}-{stem}-{name}-{seed}.checkpoint"
        train(model, split, RECIPES["cifar10"], seed=seed, checkpoint=checkpoint, resume=True)
        line = f"{name}, seed {seed}: QNN {evaluate(model, test).accuracy:.2%}"
        if not VARIANTS[name].distance:
            line += f", SNN {evaluate(to_snn(freeze(model)), test).accuracy:.2%}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
