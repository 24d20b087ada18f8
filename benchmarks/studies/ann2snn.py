"""One CIFAR-10 CNN, converted by us and by spikingjelly's rate-coded ann2snn.

    python -m benchmarks.studies.ann2snn ROOT [--weights cnn.pt]

The CNN pools by averages, as ann2snn advises. Each converter calibrates on the same 512 training
images, and all are tested on the same test images. Spikes are those of the ReLUs' neurons.
"""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
from spikingjelly.activation_based import ann2snn, functional, neuron
from torch import Tensor, nn

from benchmarks.harness import print_table
from benchmarks.studies.cifar_training import BATCH, cifar, train
from lapis_snn import energy
from lapis_snn.converters import freeze, quantize, to_snn, verify

WINDOW, CALIBRATING = 15, 512
# Ours takes five windows from input to logits.
STEPS = (WINDOW, 5 * WINDOW, 10 * WINDOW)
RECIPES: dict[str, Callable[[list[Tensor]], ann2snn.ConversionRecipe]] = {
    "default": lambda batches: ann2snn.RateCodingRecipe(batches),
    "99.9%": lambda batches: ann2snn.RateCodingRecipe(batches, mode="99.9%"),
    "99.9%, by channel, half threshold": lambda batches: ann2snn.RateCodingRecipe(
        batches, mode="99.9%", channel_wise=True, half_threshold=True
    ),
}

Row = tuple[str, float, int | str, float | str]


def cnn() -> nn.Sequential:
    model = nn.Sequential()
    for inputs, outputs in ((3, 16), (16, 32), (32, 64), (64, 64)):
        conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        model.extend([conv, nn.BatchNorm2d(outputs), nn.ReLU(), nn.AvgPool2d(2)])
    return model.extend([nn.Flatten(), nn.Linear(64 * 2 * 2, 10)])


def accuracy(logits: Tensor, labels: Tensor) -> float:
    return 100 * (logits.argmax(1) == labels).float().mean().item()


def ours(model: nn.Module, calibration: list[Tensor], images: Tensor, labels: Tensor) -> Row:
    integer_net = freeze(quantize(model, calibration, WINDOW, input_window=None))
    snn = to_snn(integer_net)
    if not (proof := verify(integer_net, snn, [images[:BATCH]])):
        raise SystemExit(str(proof))
    report = energy.estimate(snn, [images])
    hidden = energy.Tally.sum(layer for name, layer in report.layers.items() if name != "input")
    spikes = hidden.spikes / hidden.neurons
    return (
        f"lapis-snn, window {WINDOW}",
        accuracy(snn(images), labels),
        report.latency_steps,
        spikes,
    )


def rate_coded(name: str, snn: nn.Module, images: Tensor, labels: Tensor) -> list[Row]:
    fired: list[tuple[float, int]] = []
    for module in snn.modules():
        if isinstance(module, neuron.BaseNode):
            module.register_forward_hook(lambda _, x, y: fired.append((y.sum().item(), y.numel())))
    logits: dict[int, list[Tensor]] = {steps: [] for steps in STEPS}
    spikes, neuron_steps = dict.fromkeys(STEPS, 0.0), dict.fromkeys(STEPS, 0)
    for batch in images.split(BATCH):
        functional.reset_net(snn)
        fired.clear()
        total = torch.zeros(())
        for step in range(1, max(STEPS) + 1):
            total = total + snn(batch)
            if step in STEPS:
                logits[step].append(total)
                spikes[step] += sum(count for count, _ in fired)
                neuron_steps[step] += sum(size for _, size in fired)
    return [
        (
            f"ann2snn, {name}",
            accuracy(torch.cat(logits[steps]), labels),
            steps,
            spikes[steps] * steps / neuron_steps[steps],
        )
        for steps in STEPS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--weights", type=Path, help="keep the trained CNN here between runs")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--limit", type=int, default=2000, help="test images")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = cnn().to(memory_format=torch.channels_last)
    training = cifar(args.root, train=True)
    if args.weights and args.weights.exists():
        model.load_state_dict(torch.load(args.weights, weights_only=True))
    else:
        train(model, *training, args.epochs)
        if args.weights:
            torch.save(model.state_dict(), args.weights)
    calibration = list(training[0][:CALIBRATING].split(BATCH))
    images, labels = (part[: args.limit] for part in cifar(args.root, train=False))

    with torch.no_grad():
        logits = torch.cat([model.eval()(batch) for batch in images.split(BATCH)])
        rows = [
            ("float", accuracy(logits, labels), "", ""),
            ours(model, calibration, images, labels),
        ]
        for name, recipe in RECIPES.items():
            snn = ann2snn.Converter(recipe(calibration)).convert(copy.deepcopy(model))
            rows += rate_coded(name, snn, images, labels)
    print_table(
        f"{len(images):,} CIFAR-10 test images",
        ("network", "accuracy, %", "steps", "spikes a neuron"),
        [(name, f"{score:.2f}", *rest) for name, score, *rest in rows],
    )


if __name__ == "__main__":
    main()
