"""Networks that were trained with whole-number activations, as one-spike networks.

    python -m benchmarks.studies.integer_spikes CLONES --root data --weights runs

CLONES holds a clone of BICLab/Spike-Driven-Transformer-V3, whose model file this script imports and
runs. The VGG is written here, with the activation of QCFS. Both train on a CPU in minutes. A
network's own count takes an activation of k for k spikes, and its first layer for MACs.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.harness import print_table
from benchmarks.studies.ann2snn import CALIBRATING, accuracy
from benchmarks.studies.cifar_training import BATCH, cifar, train
from benchmarks.studies.newer_repositories import V3, imported
from lapis_snn import energy
from lapis_snn.converters import freeze, quantize, to_snn, verify

LEVELS, COUNTED = 4, 256


def e_spikeformer(clones: Path) -> nn.Module:
    """Narrow, with three of its eight attention blocks, and one stride less: 16 tokens."""
    models = imported(clones / V3, "models")
    model = models.Spiking_vit_MetaFormer_Spike_SepConv(
        in_channels=3,
        num_classes=10,
        embed_dim=[32, 48, 64, 64],
        num_heads=4,
        mlp_ratios=2,
        depths=8,
    )
    del model.block3[2:], model.block4[1:]
    model.downsample3.encode_conv.stride = (1, 1)
    return model


class ClipFloorShift(nn.Module):
    """Rounds to ``LEVELS`` equal steps up to a learned top."""

    def __init__(self) -> None:
        super().__init__()
        self.top = nn.Parameter(torch.tensor(3.0))

    def forward(self, x: Tensor) -> Tensor:
        steps = (x / self.top).clamp(0, 1) * LEVELS
        steps = steps + ((steps + 0.5).floor() - steps).detach()
        return steps * (self.top / LEVELS)


def qcfs_vgg(clones: Path) -> nn.Module:
    model, inputs = nn.Sequential(), 3
    for stage in ((16,), (32, 32), (64, 64), (128,)):
        for outputs in stage:
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            model.extend([conv, nn.BatchNorm2d(outputs), ClipFloorShift()])
            inputs = outputs
        model.append(nn.AvgPool2d(2))
    return model.extend([nn.Flatten(), nn.Linear(4 * inputs, 10)])


MODELS = {"E-SpikeFormer": (e_spikeformer, 1), "QCFS VGG": (qcfs_vgg, 4)}


@torch.no_grad()
def rows_of(
    name: str, model: nn.Module, calibration: Tensor, test: tuple[Tensor, Tensor]
) -> list[tuple[object, ...]]:
    images, labels = test
    integer_net = freeze(quantize(model, calibration.split(BATCH)))
    proof = verify(integer_net, to_snn(integer_net), images[:COUNTED].split(BATCH))
    rows = []
    for label, form, mismatches in (name, model, ""), ("one spike", integer_net, proof.mismatches):
        logits = torch.cat([form(batch) for batch in images.split(BATCH)])
        report = energy.estimate(form, images[:COUNTED].split(BATCH))
        papers = report.papers
        counts = papers.sops / 1e6, papers.macs / 1e6, papers.picojoules / 1e6
        figures = (f"{x:.2f}" for x in (accuracy(logits, labels), *counts))
        rows.append((label, papers.parameters, papers.steps, *figures, mismatches))
        print(*rows[-1], flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clones", type=Path)
    parser.add_argument("--root", type=Path, required=True)
    parser.add_argument("--weights", type=Path, required=True, help="a folder that keeps them")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args = parser.parse_args()
    args.weights.mkdir(exist_ok=True)
    training, test = (cifar(args.root, train=part) for part in (True, False))
    rows = []
    for name in args.models:
        torch.manual_seed(0)
        (make, epochs), weights = MODELS[name], args.weights / f"{name}.pt"
        model = make(args.clones)
        if weights.exists():
            model.load_state_dict(torch.load(weights, weights_only=True))
        else:
            train(model, *training, epochs)
            torch.save(model.state_dict(), weights)
        rows += rows_of(name, model.eval(), training[0][:CALIBRATING], test)
    print_table(
        f"Accuracy on CIFAR-10's test set; counts and mismatches on {COUNTED} of its images",
        ("network", "parameters", "steps", "accuracy, %", "M SOPs", "M MACs", "uJ", "mismatches"),
        rows,
    )


if __name__ == "__main__":
    main()
