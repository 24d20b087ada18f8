"""Small float networks of every shape that `quantize` accepts, drawn from a seed."""

import random

import torch
from torch import nn
from torch.nn import functional as F

from tests.quantize.support import Apply


class Residual(nn.Module):
    def __init__(self, branch, skip):
        super().__init__()
        self.branch, self.skip = branch, skip

    def forward(self, x):
        return self.branch(x) + self.skip(x)


class Joined(nn.Module):
    def __init__(self, axis, *branches):
        super().__init__()
        self.axis, self.branches = axis, nn.ModuleList(branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], self.axis)


class Draw:
    """Each method takes a sample's shape, ``[channels, *sides]``, and gives a layer for it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = lambda *options: self.random.choice(options)

    def conv(self, shape, outputs=None, same=False):
        outputs = outputs or self.pick(2, 4, 6)
        groups = self.pick(*(g for g in (1, 1, 2, outputs) if shape[0] % g == outputs % g == 0))
        size = [self.pick(1, 2, 3) for _ in shape[1:]]
        dilation = self.pick(1, 1, 2)
        fits = all(side > (taps - 1) * dilation for side, taps in zip(shape[1:], size, strict=True))
        stride, padding = (1, "same") if same else (self.pick(1, 2), self.pick(0, 1) if fits else 2)
        kind = nn.Conv1d if len(shape) == 2 else nn.Conv2d
        layer = kind(shape[0], outputs, size, stride, padding, dilation, groups, self.pick(0, 1))
        nn.init.kaiming_normal_(layer.weight)
        if self.random.random() < 0.2:
            layer.weight.data[0] *= self.pick(0, 1e-3, 1e-30)
        return layer

    def norm(self, shape):
        layer = (nn.BatchNorm1d if len(shape) == 2 else nn.BatchNorm2d)(shape[0], momentum=1)
        layer.weight.data.uniform_(0.5, 1.5)[0] *= self.pick(1, 1, -1, 0, 1e-6)
        layer.bias.data.normal_(0.2, 0.3)
        return layer

    def relu(self, shape=None):
        return self.pick(nn.ReLU(), nn.ReLU(), nn.ReLU6(), Apply(F.relu))

    def pool(self, shape):
        axes = len(shape) - 1
        size, stride, ceil = self.pick(2, 3), self.pick(1, 2), self.pick(False, True)
        padding = self.pick(0, 1) if min(shape[1:]) >= size else 1
        return self.pick(
            getattr(nn, f"MaxPool{axes}d")(size, stride, padding, ceil_mode=ceil),
            getattr(nn, f"MaxPool{axes}d")(3, stride, 1),
            getattr(nn, f"AvgPool{axes}d")(size, stride, padding, ceil, self.pick(False, True)),
            getattr(nn, f"AdaptiveAvgPool{axes}d")(self.pick(2, 3, 5)),
        )

    def branch(self, shape):
        layers = [self.conv(shape, shape[0], same=True)]
        layers += [make(shape) for make in (self.norm, self.relu) if self.pick(False, True)]
        return nn.Sequential(*layers)

    def side(self, shape):
        blur = getattr(nn, f"AvgPool{len(shape) - 1}d")(3, 1, 1)
        return self.pick(nn.Identity(), nn.Identity(), self.branch(shape), self.norm(shape), blur)

    def residual(self, shape):
        return Residual(self.branch(shape), self.side(shape))

    def joined(self, shape):
        return Joined(self.pick(1, 1, -1), self.branch(shape), self.side(shape))

    def other(self, shape):
        factor = torch.rand(shape[0], *[1] * (len(shape) - 1)) + 0.5
        return self.pick(
            nn.Dropout(),
            nn.Linear(shape[-1], 5),
            Apply(lambda x: x.transpose(1, -1)),
            Apply(lambda x: (x - 0.1) / factor),
            Apply(lambda x: x.mean(1, keepdim=True)),
            Apply(lambda x: x - 0.5 * x),
        )


def random_network(seed, batch=None):
    """A model in evaluation mode, and a batch for it."""
    torch.manual_seed(seed)
    draw = Draw(seed)
    shape = draw.pick((2, 11), (3, 7, 8), (1, 6, 6))
    batch = draw.pick(torch.rand, torch.randn)(48, *shape) if batch is None else batch
    kinds = [draw.conv, draw.norm, draw.relu, draw.relu, draw.pool, draw.residual, draw.joined]
    model, x = nn.Sequential(), batch

    @torch.no_grad()
    def append(layer):
        nonlocal x
        # One pass in training mode gives batch norm its statistics.
        layer.train()(x)
        x = layer.eval()(x)
        model.append(layer)

    for _ in range(draw.random.randint(2, 7)):
        append(draw.pick(*kinds, draw.other)(x.shape[1:]))
    append(draw.pick(nn.Flatten(), Apply(lambda x: x.flatten(2).mean(2))))
    append(nn.Linear(x.shape[1], 5))
    return model.eval(), batch
