"""Token reduction in a converted vision transformer.

    python -m benchmarks.studies.vit_tokens search vit.safetensors PHOTOS --out fewer.safetensors
    python -m benchmarks.studies.vit_tokens test fewer.safetensors TEST
    python -m benchmarks.studies.vit_tokens time fewer.safetensors TEST
    python -m benchmarks.studies.vit_tokens scores vit.safetensors TEST --photos PHOTOS --out a.png

PHOTOS is any folder of images, and chooses the settings. TEST holds ImageNet validation
photographs, in folders named by class index.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import describe_machine, print_table, race
from lapis_snn import apply_uncert, energy, load, save
from lapis_snn.common.copies import copy_of
from lapis_snn.converters import verify
from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets.folder import images_below
from lapis_snn.graph import IntegerNetwork
from lapis_snn.uncert import Sweep, find_handle, fit_heads, search, sweep

BATCH, COUNTED = 3, 8


def photographs(network: Any, folder: Path, count: int) -> tuple[Tensor, list[str]]:
    """Evenly spaced ones, each with the name of its folder."""
    paths = images_below(folder)
    paths = [paths[at] for at in spread(len(paths), count)]
    return torch.stack([network.preprocessing(x) for x in paths]), [x.parent.name for x in paths]


def labelled(network: Any, args: argparse.Namespace) -> list[tuple[Tensor, Tensor]]:
    images, folders = photographs(network, args.folder, args.limit)
    labels = torch.tensor([int(name) for name in folders])
    return list(zip(images.split(BATCH), labels.split(BATCH), strict=True))


def whole_and_reduced(snn: Any) -> dict[str, Any]:
    whole = copy_of(snn)
    find_handle(whole).remove()
    return {"whole": whole, "reduced": snn}


def choose(snn: Any, args: argparse.Namespace) -> None:
    images, _ = photographs(snn, args.folder, args.limit)
    choice = search(IntegerNetwork(snn), images.split(BATCH), args.budget, score=args.score)
    print(choice)
    apply_uncert(snn, **choice.options)
    save(snn, args.out)


def test(snn: Any, args: argparse.Namespace) -> None:
    batches = labelled(snn, args)
    images, labels = map(torch.cat, zip(*batches, strict=True))
    few, rows, first = images[spread(len(images), COUNTED)], [], None
    for name, network in whole_and_reduced(snn).items():
        chosen = IntegerNetwork(network)(images).argmax(1)
        first = chosen if first is None else first
        shares = (f"{(chosen == x).float().mean():.1%}" for x in (labels, first))
        total = energy.estimate(network, [few]).total
        spent = sum(total.operations.values()), total.picojoules, total.full_picojoules
        rows.append([name, *shares, *(x / 1e9 for x in spent)])
    header = ["", "Top-1", "Same class", "G operations", "Arithmetic, mJ", "Full energy, mJ"]
    print_table(f"{find_handle(snn)}; {len(images)} photographs", header, rows)
    print(verify(IntegerNetwork(snn), snn, [few]))


def time(snn: Any, args: argparse.Namespace) -> None:
    images, _ = photographs(snn, args.folder, 2 * BATCH)
    rows = []
    for form, make in ("integer network", IntegerNetwork), ("SNN", lambda network: network):
        runs = {name: partial(make(x), images) for name, x in whole_and_reduced(snn).items()}
        whole, reduced = (1e3 * x / len(images) for x in race(runs, rounds=3).values())
        rows.append([form, whole, reduced, whole / reduced])
    print_table(describe_machine(), ["", "Whole, ms", "Reduced, ms", "Times as fast"], rows)


def scores(snn: Any, args: argparse.Namespace) -> None:
    network, batches = IntegerNetwork(snn), labelled(snn, args)
    options = {"keep": args.keep, "blocks": [3, 6, 9], "restore": False, "seed": 0, "seeds": 1}
    heads = fit_heads(network, photographs(snn, args.photos, 48)[0].split(BATCH), options["blocks"])
    plain = ["attention", "difference", "firing_rate", "random", "uncert"]
    sweeps = {
        "": sweep(network, batches, score=plain, **options),
        ", fitted heads": sweep(network, batches, score="uncert", head=heads, **options),
        ", merging": sweep(network, batches, score="attention", mode="merge", **options),
    }
    rows = [x._replace(score=x.score + way) for way, each in sweeps.items() for x in each.rows]
    first = sweeps[""]
    found = Sweep(first.unpruned, tuple(rows), first.blocks, first.samples, first.unit)
    print(found)
    found.plot(["operations"]).savefig(args.out, dpi=110)


def main() -> None:
    commands = {"search": choose, "test": test, "time": time, "scores": scores}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("snn", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--budget", type=float, default=0.61)
    parser.add_argument("--score", nargs="+")
    parser.add_argument("--keep", type=float, nargs="+", default=[0.7, 0.45])
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    with torch.no_grad():
        commands[args.command](load(args.snn), args)


if __name__ == "__main__":
    main()
