"""Pretrained models as one-spike networks: accuracy, spikes, latency and energy.

    python -m benchmarks.studies.pretrained MODEL PHOTOS TEST --runs 63,6,lapis 255,8,dot

PHOTOS is any folder of images, and calibrates. TEST holds ImageNet validation photographs, in
folders named by class index. A run is a window, the weights' bits and, for a transformer, one of
lapis, dot, pow2 and none. The last two change the lapis run's QNN, and a window such as 63:15
gives the QNN of window 63 only 15 codes over the same ranges; these fit nothing anew. Each QNN and
each result is kept in --cache, so an interrupted study goes on where it stopped.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import print_table
from lapis_snn import energy, load, save
from lapis_snn.converters import freeze, load_pretrained, quantize, to_snn, verify
from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets.folder import images_below
from lapis_snn.nn import InputQuantizer
from lapis_snn.nn.converted_attention import DistanceAttention
from lapis_snn.training.distillation import change_window

SIMULATED, BATCH = 8, 4


def converted(model: Any, run: str, args: argparse.Namespace) -> nn.Module:
    windows, bits, kind = [*run.split(","), "lapis"][:3]
    window, _, changed = windows.partition(":")
    attention = "dot" if kind == "dot" else "lapis"
    kept = args.cache / f"{window}-{bits}-{attention}.safetensors"
    if not kept.exists():
        paths = images_below(args.photos)
        images = (model.preprocessing(paths[at])[None] for at in spread(len(paths), args.calibrate))
        save(
            quantize(model, images, int(window), int(bits), input_window=255, attention=attention),
            kept,
        )
    qnn = load(kept)
    for layer in qnn.modules():
        if changed and not isinstance(layer, InputQuantizer):
            change_window(layer, int(changed))
        if isinstance(layer, DistanceAttention) and kind == "pow2":
            layer.normalize = "pow2"
        elif isinstance(layer, DistanceAttention) and kind == "none":
            # Every key then counts alike, so each token gets the mean of v.
            layer.log_tau.fill_(30)
    return qnn


def classes(network: Any, images: Tensor) -> list[int]:
    return torch.cat([network(x).argmax(1) for x in images.split(BATCH)]).tolist()


def measure(qnn: nn.Module, images: Tensor, run: str, args: argparse.Namespace) -> dict[str, Any]:
    integer_net = freeze(qnn)
    snn, few = to_snn(integer_net), images[spread(len(images), SIMULATED)]
    found: dict[str, Any] = {"chosen": classes(integer_net, images)}
    for prices in energy.PRICES if run in args.paper else ["45nm"]:
        found[prices] = energy.estimate(snn, [few], prices=prices).to_dict() | {"layers": None}
    return found | {"verify": str(verify(integer_net, snn, [few])) if run in args.verify else ""}


def millijoules(tally: dict[str, Any] | None) -> list[list[object]]:
    """Of the SNN and then the dense networks: the arithmetic, and the full energy."""
    if tally is None:
        return []
    spent = (
        ("arithmetic", tally["picojoules"], "ratios"),
        ("full", tally["full_picojoules"], "full_ratios"),
    )
    return [
        [name, *(x * snn / 1e9 for x in (1, *tally[ratios].values()))]
        for name, snn, ratios in spent
    ]


def remembered(path: Path, work: Any) -> Any:
    if not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def percent(hits: Tensor) -> str:
    return f"{hits.float().mean():.1%}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("photos", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--runs", nargs="+", default=["15,8", "63,8"])
    parser.add_argument("--verify", nargs="+", default=[], help="runs to simulate on spikes")
    parser.add_argument("--paper", nargs="+", default=[], help="runs to price as the paper does")
    parser.add_argument("--calibrate", type=int, default=64, help="photographs to calibrate on")
    parser.add_argument("--limit", type=int, help="test on only this many photographs")
    parser.add_argument("--cache", type=Path, required=True, help="a folder for this model alone")
    args = parser.parse_args()
    args.cache.mkdir(parents=True, exist_ok=True)

    model: Any = load_pretrained(args.model)
    paths = images_below(args.test)
    images = torch.stack([model.preprocessing(path) for path in paths])
    labels = torch.tensor([int(path.parent.name) for path in paths])
    in_float = torch.tensor(remembered(args.cache / "float.json", lambda: classes(model, images)))
    if args.limit:
        few = spread(len(paths), args.limit)
        paths, images, labels, in_float = (
            [paths[x] for x in few],
            images[few],
            labels[few],
            in_float[few],
        )
    for run in args.runs:
        found = remembered(
            args.cache / f"{run}-{len(paths)}.json",
            lambda run=run: measure(converted(model, run, args), images, run, args),
        )
        chosen, spent = torch.tensor(found["chosen"]), found["45nm"]
        row = [run, percent(chosen == labels), percent(chosen == in_float)]
        print_table(
            f"{len(paths)} photographs, float {percent(in_float == labels)}. {found['verify']}",
            ("run", "top-1", "same class", "spikes a neuron", "steps"),
            [[*row, spent["total"]["spikes_per_neuron"], spent["latency_steps"]]],
        )
        print_table(
            "Millijoules; the dense networks have the converted network's shapes",
            ("prices", "part", "counted", "SNN", *spent["total"]["dense_picojoules"]),
            [
                (prices, part, *energies)
                for prices in energy.PRICES.keys() & found.keys()
                for part in ("total", "attention")
                for energies in millijoules(found[prices][part])
            ],
        )


if __name__ == "__main__":
    main()
