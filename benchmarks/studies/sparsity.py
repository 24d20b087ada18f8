"""Accuracy against operations for a converted image model, at several sparsities.

    python -m benchmarks.studies.sparsity measure MODEL qnn.safetensors PHOTOS TEST --cache runs
    python -m benchmarks.studies.sparsity plot runs sparsity.png

The QNN is from `lapis-snn convert --save-qnn`. Each sparsity gives it dead zones as `quantize`
does, on PHOTOS; 0 leaves it as it is. With --distill, `distill` reaches the sparsity instead. TEST
holds ImageNet validation photographs, in folders named by class index. Each result is kept in
--cache, so an interrupted study goes on where it stopped.
"""

import argparse
import copy
import functools
import json
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.harness import print_table
from benchmarks.studies.pretrained import SIMULATED, classes, remembered
from lapis_snn import apply_uncert, energy, load, save
from lapis_snn.cli.convert import augmented_images
from lapis_snn.converters import freeze, load_pretrained, to_snn, verify
from lapis_snn.converters.passes.dead_zones import DeadZones
from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets.folder import images_below
from lapis_snn.datasets.model_data import carry_over
from lapis_snn.training import distill

CALIBRATING = 85
MERGING = {"blocks": [3, 6, 9], "score": "attention", "mode": "merge", "restore": False}
#: Top-1 on all of ImageNet and millijoules, as their papers give them.
PUBLISHED = {"E-SpikeFormer": (84.0, 30.9), "QKFormer": (84.2, 38.9)}


def score(
    qnn: Any, keep: float, images: Tensor, labels: Tensor, in_float: Tensor
) -> dict[str, Any]:
    integer_net, few = freeze(qnn), images[spread(len(images), SIMULATED)]
    if keep < 1:
        apply_uncert(integer_net, keep=keep, **MERGING)
    chosen, report = torch.tensor(classes(integer_net, images)), energy.estimate(integer_net, [few])
    total, rival = report.total, "int8_skipping_zeros"
    return {
        "top-1": 100 * (chosen == labels).double().mean().item(),
        "float": 100 * (in_float == labels).double().mean().item(),
        "same class": 100 * (chosen == in_float).double().mean().item(),
        "G additions": total.operations["synaptic"] / 1e9,
        "G SOPs": report.papers.sops / 1e9,
        "papers' mJ": report.papers.millijoules,
        "full mJ": total.full_picojoules / 1e9,
        "int8's": total.dense_full_picojoules[rival] / 1e9,
        "sorted mJ": total.sorted_picojoules / 1e9,
        "int8's, sorted": total.dense_sorted_picojoules[rival] / 1e9,
        "steps": report.latency_steps,
        "mismatches": verify(integer_net, to_snn(integer_net), [few]).mismatches,
    }


def distilled(qnn: Any, teacher: Any, photos: list[Path], sparsity: float, epochs: int) -> Any:
    torch.manual_seed(0)
    shown = augmented_images(photos, qnn.preprocessing, seed=0)
    return distill(
        qnn, teacher, shown, epochs=epochs, sparsity=sparsity or None, amp=True, progress=True
    )


@torch.no_grad()
def measure(args: argparse.Namespace) -> None:
    args.cache.mkdir(parents=True, exist_ok=True)
    qnn, paths, photos = load(args.qnn), images_below(args.test), images_below(args.photos)
    images = torch.stack([qnn.preprocessing(path) for path in paths])
    labels = torch.tensor([int(path.parent.name) for path in paths])
    in_float = torch.tensor(
        remembered(args.cache / "float.json", lambda: classes(load_pretrained(args.model), images))
    )

    @functools.cache
    def priced() -> DeadZones:
        chosen = [photos[at] for at in spread(len(photos), CALIBRATING)]
        return DeadZones(copy.deepcopy(qnn), torch.stack([*map(qnn.preprocessing, chosen)]))

    name = args.qnn.stem + ", distilled" * bool(args.distill)

    def sparse(sparsity: float) -> Any:
        kept = args.cache / f"{name}-{sparsity}.safetensors"
        if args.distill and not kept.exists():
            save(distilled(qnn, load_pretrained(args.model), photos, sparsity, args.distill), kept)
        elif sparsity and not kept.exists():
            zones = copy.deepcopy(priced())
            zones.reach(sparsity)
            carry_over(qnn, zones.qnn)
            save(zones.qnn, kept)
        return load(kept) if kept.exists() else qnn

    for sparsity in args.sparsities:
        for keep in args.keep:
            row = {"QNN": name, "sparsity": sparsity, "keep": keep}
            row = remembered(
                args.cache / f"row-{name}-{sparsity}-{keep}.json",
                lambda x=row: x | score(sparse(x["sparsity"]), x["keep"], images, labels, in_float),
            )
            print_table(f"{len(paths)} photographs", list(row), [list(row.values())])


def plot(rows: list[dict[str, Any]], samples: int) -> Figure:
    figure = Figure((9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[1, 1])
    measures = (
        ("G additions", "Billion synaptic additions an image"),
        ("papers' mJ", "mJ an image, as papers count"),
    )
    note: dict[str, Any] = {"textcoords": "offset points", "fontsize": 8}
    for axes, (key, title) in zip(panels, measures, strict=True):
        axes.axhline(rows[0]["float"], color="0.5", linestyle=":", label="float model")
        for name, keep in sorted({(row["QNN"], row["keep"]) for row in rows}, reverse=True):
            own = [row for row in rows if (row["QNN"], row["keep"]) == (name, keep)]
            own.sort(key=lambda row: row[key])
            x, y = [row[key] for row in own], [row["top-1"] for row in own]
            errors = [(top * (100 - top) / samples) ** 0.5 for top in y]
            label = name + (f", merged to {keep:.0%} three times" if keep < 1 else "")
            axes.errorbar(x, y, errors, fmt="o-", elinewidth=0.5, label=label)
        axes.set(xlabel=title, xlim=(0, None))
        axes.grid(alpha=0.3)
    for row in rows:
        if row["sparsity"] and not row["QNN"].endswith("distilled"):
            panels[0].annotate(row["sparsity"], (row["G additions"], row["top-1"]), (7, -3), **note)
    for name, (top, millijoules) in PUBLISHED.items():
        panels[1].plot(millijoules, top, "k^")
        panels[1].annotate(f"{name}\n(its paper)", (millijoules, top), (0, 8), ha="center", **note)
    panels[0].set_ylabel("ImageNet top-1, %")
    panels[1].set_xlim(0, 45)
    panels[1].legend(fontsize=8, loc="lower right")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    measuring, plotting = commands.add_parser("measure"), commands.add_parser("plot")
    measuring.add_argument("model")
    for name in ("qnn", "photos", "test"):
        measuring.add_argument(name, type=Path)
    measuring.add_argument("--sparsities", type=float, nargs="+", default=[0.0])
    measuring.add_argument("--keep", type=float, nargs="+", default=[1.0], help="of the tokens")
    measuring.add_argument("--distill", type=int, metavar="EPOCHS", help="as `convert --amp` does")
    measuring.add_argument(
        "--cache", type=Path, required=True, help="a folder for this model alone"
    )
    plotting.add_argument("cache", type=Path)
    plotting.add_argument("picture")
    args = parser.parse_args()
    if args.command == "measure":
        measure(args)
    else:
        rows = [json.loads(path.read_text()) for path in args.cache.glob("row-*.json")]
        samples = len(json.loads((args.cache / "float.json").read_text()))
        plot(rows, samples).savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
