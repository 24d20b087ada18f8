"""A CIFAR-10 CNN on Loihi's stock neurons.

    python -m benchmarks.studies.stock_neurons ROOT [--weights cnn.pt] [--lava 20]

The last 5,000 training images are the validation split, on which the windows were chosen. --lava
needs Lava's environment, and fails unless every spike and logit of that many images is the SNN's.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import print_table
from benchmarks.studies.cifar_training import cifar, train
from benchmarks.studies.small_networks import block
from lapis_snn.converters import export_lava, freeze, loihi_fit, quantize, to_snn
from lapis_snn.converters.export.lines import input_times
from lapis_snn.converters.export.stock.map_nodes import to_stock_circuit
from lapis_snn.converters.export.stock.simulate import simulate
from lapis_snn.graph import IntegerNetwork

RECIPE: dict[str, Any] = {"epochs": 12, "batch": 128, "decay": 0.1, "shift": 2, "smoothing": 0.1}
# The longest windows with which a sample can enter every 64 steps.
WINDOW, INPUT_WINDOW = 20, 42
VALIDATING, CALIBRATING, AT_ONCE = 5000, 512, 20


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = block(width, width), block(width, width, act=nn.Identity)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.second(self.first(x))).relu()


def cnn() -> nn.Sequential:
    return nn.Sequential(
        *(block(3, 24), nn.MaxPool2d(2), block(24, 48), nn.MaxPool2d(2), Residual(48)),
        *(nn.AvgPool2d(2), block(48, 96), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(384, 10)),
    )


def on_the_chip(network: IntegerNetwork, images: Tensor, current_decay: int) -> tuple[Tensor, int]:
    """The logits in Loihi's arithmetic, and how often a neuron fired out of turn."""
    circuit, logits, misfires = to_stock_circuit(network, lag=1), [], 0
    for x in images.split(AT_ONCE):
        *_, readout = outcomes = list(simulate(circuit, input_times(network, x), current_decay))
        logits.append(readout.voltage * torch.tensor(circuit.units[readout.population.node]))
        misfires += sum(outcome.peaks.misfires for outcome in outcomes)
    return torch.cat(logits), misfires


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--weights", type=Path, default=Path("stock-cnn.pt"), help="kept here")
    parser.add_argument("--stepped", type=int, default=2000, help="images to run step by step")
    parser.add_argument("--lava", type=int, default=0, metavar="IMAGES")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, (seen, labels) = cnn().to(memory_format=torch.channels_last), cifar(args.root, True)
    if not args.weights.exists():
        train(model, seen[:-VALIDATING], labels[:-VALIDATING], **RECIPE)
        torch.save(model.state_dict(), args.weights)
    model.eval().load_state_dict(torch.load(args.weights, weights_only=True))
    qnn = quantize(model, [seen[:CALIBRATING]], WINDOW, input_window=INPUT_WINDOW)
    network = freeze(qnn, target="loihi")

    images, labels = cifar(args.root, train=False)

    def accuracy(logits: Tensor) -> float:
        return 100 * (logits.argmax(1) == labels[: len(logits)]).float().mean().item()

    rows: list[tuple[str, float | str, float, int | str]] = []
    for name, form in {"float": model, "no target": freeze(qnn), "for Loihi": network}.items():
        with torch.no_grad():
            logits = torch.cat([form(x) for x in images.split(250)])
        rows.append((name, accuracy(logits), accuracy(logits[: args.stepped]), ""))
    for du in (-1, 0):
        logits, misfires = on_the_chip(network, images[: args.stepped], current_decay=du + 1)
        rows.append((f"step by step, du = {du}", "", accuracy(logits), misfires))
    header = ("network", "all", f"the first {args.stepped:,}", "misfires")
    print_table("Accuracy on the test images, %", header, rows)
    if not args.lava:
        print(loihi_fit(network, [images[:AT_ONCE]]))
        return
    with tempfile.TemporaryDirectory() as folder:
        print(export_lava(to_snn(network), f"{folder}/cnn.h5", verify_on=[images[: args.lava]]))


if __name__ == "__main__":
    main()
