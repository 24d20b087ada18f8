"""Uncert beside random choice and firing rate, on a trained model.

    python -m benchmarks.studies.uncert own.pt --attention own --root data
    python -m benchmarks.studies.uncert lapis.safetensors --root data --validation --blocks 0

A ``.pt`` file holds the weights of ``benchmarks.studies.spikformer``; any other is a saved QNN.
``--validation`` reads the last 5,000 training images, which the model must not have trained on.
"""

import argparse
import copy
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from benchmarks.harness import print_table
from lapis_snn import load
from lapis_snn.converters import freeze, to_snn
from lapis_snn.datasets import load_split
from lapis_snn.hosts.neurons import reset_neurons
from lapis_snn.models.vit import LapisViT
from lapis_snn.uncert import sweep

HELD_OUT = 5_000
BATCH = 50

Batch = tuple[Tensor, Tensor]


def open_model(path: Path, attention: str) -> nn.Module:
    if path.suffix != ".pt":
        return load(path)
    from benchmarks.studies.spikformer import build

    model = build(attention)
    model.load_state_dict(torch.load(path, weights_only=True))
    return model.eval()


def open_data(model: nn.Module, args: argparse.Namespace) -> DataLoader:
    shape = {}
    if isinstance(model, LapisViT):
        plan = model.architecture
        shape = {"image_size": plan.image_size, "frames": max(1, plan.channels // 2)}
    split = load_split(args.data, args.root, train=args.validation, **shape)
    indices = range(len(split))[-HELD_OUT if args.validation else 0 :]
    return DataLoader(Subset(split, indices[: args.limit]), BATCH)


def without_stem(model: nn.Module, batches: Iterable[Batch]) -> tuple[nn.Module, Iterator[Batch]]:
    """The model from its first block on, and what that gets: all settings share the stem's work."""
    rest = copy.deepcopy(model)
    if isinstance(model, LapisViT):
        rest.input = rest.stem = rest.tokens = nn.Identity()
    else:
        rest.patch_embed = nn.Identity()

    def stem(x: Tensor) -> Tensor:
        if isinstance(model, LapisViT):
            return model.tokens(model.stem(model.input(x)))
        reset_neurons(model)
        return model.patch_embed(x.expand(model.T, *x.shape))

    return rest, ((stem(x), labels) for x, labels in batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--attention", choices=["own", "lapis"], default="own")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--root", type=Path, default=Path("data"))
    parser.add_argument("--validation", action="store_true")
    parser.add_argument("--limit", type=int)
    parser.add_argument("--keep", type=float, nargs="+", default=[0.8, 0.5, 0.25])
    parser.add_argument("--score", nargs="+", default=["uncert", "random", "firing_rate"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--blocks", type=int, nargs="+")
    parser.add_argument("--mode", default="prune")
    args = parser.parse_args()

    model = open_model(args.model, args.attention)
    batches = open_data(model, args)
    options = {name: getattr(args, name) for name in ("keep", "score", "blocks", "mode")}
    found = sweep(*without_stem(model, batches), seeds=args.seeds, seed=0, **options)

    spiking = isinstance(model, LapisViT) and args.mode == "prune"
    whole = to_snn(freeze(model)) if spiking else model
    costs = sweep(whole, [[part[:16] for part in next(iter(batches))]], seeds=1, seed=0, **options)
    rows = [
        [
            row.score,
            row.keep,
            f"{100 * row.accuracy:.2f}",
            f"{100 * (row.accuracy - found.unpruned.accuracy):+.2f} ± {100 * row.error:.2f}",
            " ".join(f"{100 * accuracy:.2f}" for accuracy in row.by_seed),
            f"{1 - cost.operations / costs.unpruned.operations:.1%}",
        ]
        for row, cost in zip(found.rows, costs.rows, strict=True)
    ]
    title = (
        f"{found.unpruned.accuracy:.2%} of {found.samples:,} samples and "
        f"{costs.unpruned.operations:,.0f} {costs.unit} unpruned; {args.mode} in {found.blocks}"
    )
    print_table(title, ["score", "keep", "%", "change", "seeds", "operations saved"], rows)


if __name__ == "__main__":
    main()
