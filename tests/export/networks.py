"""Small one-spike networks, and a checkpoint of LAPLEX blocks that is made without Lava."""

import itertools
import math

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.converters.passes.report_loss import unreported
from lapis_snn.nn import (
    InputQuantizer,
    LaplexLinear,
    QuantizedConv2d,
    QuantizedLinear,
    Quantizer,
)


def digits(count):
    """Below zero in places, so that the input has a zero point and padding is not silence."""
    data = load_digits()
    images = torch.tensor(data.images[:count, None], dtype=torch.float32) / 16 - 0.25
    return images, torch.tensor(data.target[:count])


def trained_snn(qnn, steps=30):
    return to_snn(freeze(trained(qnn, steps)))


def trained(qnn, steps):
    images, labels = digits(256)
    optimizer = torch.optim.Adam(qnn.parameters(), 0.01)
    for _ in range(steps):
        chosen = torch.randint(len(images), (32,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(qnn(images[chosen]), labels[chosen]).backward()
        optimizer.step()
    return qnn


def small_cnn(window=15):
    return nn.Sequential(
        InputQuantizer((1, 8, 8), window),
        QuantizedConv2d(1, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        Quantizer(window),
        nn.MaxPool2d(2),
        nn.Flatten(),
        QuantizedLinear(64, 10),
    )


def checkpoint(sizes=(40, 12, 5), threshold=80, scan=False):
    """Keys and settings as released checkpoints have them; tests/lava pins the blocks to this."""
    state = {}
    for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        own = {
            "_extra_state": torch.tensor([threshold, 64, 1, 1, 1, scan, 0, 0]),
            "neuron.current_decay": torch.tensor([2048.0]),
            "neuron.voltage_decay": torch.tensor([1024.0]),
        }
        for key, value in LaplexLinear(inputs, outputs, bias=False).state_dict().items():
            own[f"synapse.laplex.{key}"] = value * (4 if key == "in_scales" else 1)
        state |= {f"blocks.{index}.{key}": value for key, value in own.items()}
    return state


def chip_weights(state, index):
    """The sum of kernels by its formula, on the chip's grid of even 64ths."""
    a, b, rows, columns, log_temperatures = (
        state[f"blocks.{index}.synapse.laplex.{key}"].double()
        for key in ("out_anchors", "in_anchors", "out_scales", "in_scales", "log_temperatures")
    )
    kernels = (-(a[:, :, None] - b[:, None]).abs() / log_temperatures.exp()[:, None, None]).exp()
    return (32 * torch.einsum("hi,hij,hj->ij", rows, kernels, columns)).round() * 2


class ResidualCNN(nn.Module):
    """Both kinds of pool, a ReLU that synapses read too, and one that is only added."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.inner = nn.Sequential(
            nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1, groups=2)
        )
        self.added = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Sequential(
            *(nn.AvgPool2d(2), nn.Conv2d(4, 6, 3, padding=1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 10)),
        )

    def forward(self, x):
        x = self.stem(x)
        x = (x + self.inner(x)).relu()
        return self.head((x + self.added(x)).relu())


class Joined(nn.Module):
    """Branches of unlike depth under one max pool, moved and pooled membranes, and upsampling."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 3, (3, 2), (1, 2), 1), nn.Conv2d(3, 2, 2, 1, "same")
        self.third, self.head = nn.Conv2d(5, 4, 3, padding=2, dilation=2), nn.Linear(24, 10)

    def forward(self, x):
        early = self.first(x).relu()
        x = F.max_pool2d(torch.cat([early, self.second(early).relu()], 1), 3, 2, 1)
        x = F.avg_pool2d(self.third(F.interpolate(x, scale_factor=2)), (4, 2))
        return self.head(x.permute(0, 2, 3, 1).flatten(1).relu())


class Bottleneck(nn.Module):
    """Values of both signs: in a stream without ReLUs, under a max pool and behind a ladder."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(1, 3, 3, padding=1), nn.Conv2d(3, 6, 3, padding=1)
        self.narrow, self.last = nn.Conv2d(6, 3, 1), nn.Conv2d(3, 4, 3, padding=1)
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        x = self.stem(x)
        x = F.max_pool2d(x + self.narrow(F.relu6(self.wide(x))), 2)
        return self.head(F.leaky_relu(self.last(x), 0.3).flatten(1))


class TwoWays(nn.Module):
    """Two of its three inputs meet, and its outputs are ready in different steps."""

    def __init__(self):
        super().__init__()
        self.image, self.table, self.apart = nn.Linear(64, 6), nn.Linear(3, 6), nn.Linear(3, 2)
        self.head = nn.Linear(6, 4)

    def forward(self, image, table, other):
        hidden = self.image(image.flatten(1)) + self.table(table)
        return {"logits": self.head(hidden.relu()), "more": (hidden, self.apart(other))}


def three_inputs():
    table = torch.randn(64, 3) * torch.tensor([1, 10, 100]) + torch.tensor([0, -20, 50])
    return {"image": digits(64)[0], "table": table, "other": -table}


def sequences():
    """Rows as channels, and then as tokens."""
    layers = [nn.Conv1d(8, 4, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2), nn.Linear(4, 5), nn.Tanh()]
    return nn.Sequential(nn.Flatten(1, 2), *layers, nn.Flatten(), nn.Linear(20, 10))


def laplex_mlp():
    return nn.Sequential(nn.Flatten(), LaplexLinear(64, 24), nn.ReLU(), LaplexLinear(24, 10))


STOCK_MODELS = (ResidualCNN, Joined, Bottleneck, sequences, laplex_mlp)


@torch.enable_grad()
def quantized(make):
    """A signed QNN of a briefly trained model. Its channels have dead zones of unlike sizes."""
    with unreported():
        qnn = quantize(trained(make(), steps=15).eval(), [digits(256)], 7, input_window=7)
    for layer in qnn.modules():
        if isinstance(layer, Quantizer) and (channels := math.prod(layer.channels or [1])) > 2:
            sizes = torch.arange(channels) % 3
            sizes[4:5] = layer.window
            layer.set_dead_zone(sizes)
        elif isinstance(layer, InputQuantizer):
            layer.set_dead_zone(torch.ones(layer.channels or ()))
    return qnn


def for_loihi(make):
    return to_snn(freeze(quantized(make), target="loihi"))
