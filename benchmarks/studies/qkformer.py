"""Token reduction in the setting of Uncert's paper: the last stage of a QKFormer, with T = 4.

    python -m benchmarks.studies.qkformer train qkformer.pt --root data
    python -m benchmarks.studies.qkformer sweep qkformer.pt --root data --plot qkformer.png

The last 5,000 training images are held out. ``--validation`` sweeps on them, not on the test set.
"""

import argparse
import dataclasses
import logging
from pathlib import Path
from typing import Any

import torch
from spikingjelly.activation_based import functional
from spikingjelly.activation_based.model.qkformer import QKFormer
from torch import Tensor, nn

from lapis_snn.datasets import load_split
from lapis_snn.functional import uncert_scores
from lapis_snn.training import RECIPES, train
from lapis_snn.training.evaluation import batches, hold_out, take
from lapis_snn.uncert import sweep

HELD_OUT = 5_000


def build() -> Any:
    """spikingjelly's QKFormer with two poolings less, so that its last stage has 8 x 8 tokens."""
    model: Any = QKFormer(
        T=4, num_classes=10, embed_dims=64, num_heads=(1, 1, 2), depths=(1, 1, 2), mlp_ratio=2
    )
    model.patch_embed1.pool2 = model.patch_embed3.pool = nn.Identity()
    for embedding in model.patch_embed1, model.patch_embed3:
        embedding.shortcut[0].stride = (1, 1)
    model.register_forward_pre_hook(lambda network, _: functional.reset_net(network))
    return model


def reverse(tokens: Tensor, logits: Tensor) -> Tensor:
    """Keep the tokens about which the head is most certain."""
    return -uncert_scores(logits)


def last_stage(model: Any) -> nn.Module:
    """The model from the input of its last stage on, since all settings share the rest."""
    rest = build()
    rest.load_state_dict(model.state_dict())
    rest.patch_embed1 = rest.patch_embed2 = rest.patch_embed3 = nn.Identity()
    rest.stage1 = rest.stage2 = nn.ModuleList()
    return rest.eval()


@torch.no_grad()
def before_last_stage(model: Any, images: Tensor) -> Tensor:
    functional.reset_net(model)
    early = model.patch_embed1, *model.stage1, model.patch_embed2, *model.stage2, model.patch_embed3
    return nn.Sequential(*early)(images.expand(model.T, *images.shape))


def measure(model: Any, args: argparse.Namespace) -> None:
    split = load_split("cifar10", args.root, train=args.validation)
    split = hold_out(split, HELD_OUT)[1] if args.validation else split
    data = list(batches(take(split, args.limit)))
    scores = [reverse if name == "reverse" else name for name in args.score]
    options = {"keep": args.keep, "score": scores, "blocks": "stage3", "seed": 0}
    options |= {"restore": not args.drop, "mode": args.mode}
    streams = ((before_last_stage(model, x), labels) for x, labels in data)
    found = sweep(last_stage(model), streams, seeds=args.seeds, **options)
    costs = sweep(model, [[part[:2] for part in data[0]]], seeds=1, **options)
    whole, *rows = (
        row._replace(operations=cost.operations)
        for row, cost in zip(*((x.unpruned, *x.rows) for x in (found, costs)), strict=True)
    )
    found = dataclasses.replace(found, unpruned=whole, rows=tuple(rows))
    print(found)
    if args.plot:
        found.plot(["operations"]).savefig(args.plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=("train", "sweep"))
    parser.add_argument("weights", type=Path)
    parser.add_argument("--root", required=True)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--limit", type=int, default=10_000)
    parser.add_argument("--keep", type=float, nargs="+", default=[0.8, 0.5, 0.25])
    every = ["uncert", "mean", "std", "reverse", "firing_rate", "attention", "difference", "random"]
    parser.add_argument("--score", nargs="+", default=every)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--mode", default="prune")
    parser.add_argument("--drop", action="store_true", help="restore=False")
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    torch.manual_seed(0)
    model = build()
    if args.command == "sweep":
        model.load_state_dict(torch.load(args.weights, weights_only=True))
        measure(model.eval(), args)
        return
    split, _ = hold_out(load_split("cifar10", args.root, train=True), HELD_OUT)
    recipe = dataclasses.replace(RECIPES["cifar10"], epochs=args.epochs, batch_size=64)
    train(model, split, recipe, checkpoint=f"{args.weights}.checkpoint", resume=True)
    torch.save(model.state_dict(), args.weights)


if __name__ == "__main__":
    main()
