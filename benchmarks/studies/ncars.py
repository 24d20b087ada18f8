"""The recipe `ncars`, with frames or first-spike codes, and with Lapis or no attention.

    python -m benchmarks.studies.ncars --root data --encoding first-spike
    python -m benchmarks.studies.ncars --root data --no-attention
    python -m benchmarks.studies.ncars --root data --validation --epochs 2

Files with neighbouring numbers show the same car a moment later. So the validation part is the
last 30% of each class; scattered files would each leave a near copy among the training files.
"""

import argparse
import dataclasses
import logging

import torch

from lapis_snn.cli.starting_models import new_model
from lapis_snn.datasets import Split, load_split
from lapis_snn.models import LapisViT
from lapis_snn.training import RECIPES, evaluate, train
from lapis_snn.training.evaluation import parted

HELD_OUT = 0.3


def hold_out_ends(split: Split) -> tuple[Split, Split]:
    held = torch.cat([torch.arange(n) >= n * (1 - HELD_OUT) for n in split.labels.bincount()])
    return parted(split, held)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True)
    parser.add_argument("--encoding", choices=("frames", "first-spike"), default="frames")
    parser.add_argument("--no-attention", action="store_true")
    parser.add_argument("--validation", action="store_true", help="score it, not the test set")
    parser.add_argument("--epochs", type=int, default=RECIPES["ncars"].epochs)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    recipe = dataclasses.replace(RECIPES["ncars"], encoding=args.encoding, epochs=args.epochs)
    torch.manual_seed(args.seed)
    model, split = new_model("ncars", args.root, recipe)
    if args.no_attention:
        torch.manual_seed(args.seed)
        model = LapisViT(dataclasses.replace(model.architecture, attention="none"))
    if args.validation:
        split, scored = hold_out_ends(split)
    else:
        scored = load_split(
            "ncars", args.root, train=False, frames=recipe.frames, encoding=recipe.encoding
        )
    train(model, split, recipe, seed=args.seed)
    score = evaluate(model, scored)
    print(f"QNN: {score.accuracy:.2%} on {score.samples:,} recordings")


if __name__ == "__main__":
    main()
