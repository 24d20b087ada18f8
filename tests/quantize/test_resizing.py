"""Freezing for another input size, against the float model at that size."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.studies.small_networks import CausalTCN, Detector, UNet
from lapis_snn import load, save
from lapis_snn.converters import freeze, quantize, to_snn, verify
from lapis_snn.nn.signature import tensors_in
from tests.quantize.support import Apply, relative_error


def classifier():
    def shuffled(x):
        return x.view(len(x), 2, 2, *x.shape[2:]).transpose(1, 2).flatten(1, 2)

    return nn.Sequential(
        nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        Apply(shuffled),
        Apply(lambda x: F.avg_pool2d(x, x.shape[2:]) + F.adaptive_max_pool2d(x, 1)),
        nn.Flatten(),
        nn.Linear(4, 3),
    )


@pytest.mark.parametrize(
    ("make", "old", "new"),
    [
        *((lambda kind=kind: UNet(kind, 4), (3, 8, 8), (3, 12, 16)) for kind in UNet.KINDS),
        (lambda: Detector(4), (3, 16, 16), (3, 24, 32)),
        (lambda: CausalTCN(8, (1, 2)), (3, 16), (3, 37)),
        (classifier, (3, 12, 12), (3, 13, 10)),
    ],
)
def test_a_network_converts_and_freezes_again_for_another_size(make, old, new, tmp_path):
    model = make().eval()
    save(quantize(model, [torch.randn(32, *old)], 255), tmp_path / "qnn")
    qnn, x = load(tmp_path / "qnn"), torch.randn(4, *new)
    integer_net = freeze(qnn, input_shape=new)
    assert verify(integer_net, to_snn(integer_net), [x[:1]])
    pairs = zip(tensors_in(integer_net(x)), tensors_in(model(x)), strict=True)
    assert all(relative_error(*pair) < 0.04 for pair in pairs)
    assert freeze(qnn).input_shape == old


@pytest.mark.parametrize(
    ("last", "shape", "reason"),
    [
        (nn.Sequential(nn.Flatten(), nn.Linear(32, 2)), (3, 12, 12), r"1\.0.* take \[72"),
        (Apply(lambda x: x[..., : x.shape[3] // 2]), (3, 12, 12), "picks fixed places"),
        (Apply(lambda x: x + torch.arange(4.0)), (3, 8, 2), "joins it to"),
        (nn.ZeroPad2d(1), (3, 9, 8), "multiples of its stride"),
        (nn.ReLU(), (12, 12), "the shape of one sample"),
    ],
)
def test_a_layer_of_fixed_size_is_named(last, shape, reason):
    qnn = quantize(nn.Sequential(nn.Conv2d(3, 2, 2, 2), last), [torch.randn(8, 3, 8, 8)], 255)
    with pytest.raises(ValueError, match=reason):
        freeze(qnn, input_shape=shape)


@pytest.mark.parametrize(
    "last",
    [
        lambda x: x.sum((2, 3)) / (x.shape[2] * x.shape[3]),
        lambda x: F.interpolate(x, scale_factor=0.5, mode="area"),
    ],
)
def test_a_mean_follows_the_new_size(last):
    model, x = nn.Sequential(nn.Conv2d(3, 2, 1), Apply(last)), torch.randn(4, 3, 12, 10)
    qnn = quantize(model, [torch.randn(32, 3, 8, 8)], 255)
    assert relative_error(freeze(qnn, input_shape=(3, 12, 10))(x), model(x)) < 0.03


@pytest.mark.parametrize(
    "last",
    [
        lambda x: x / x.shape[3] ** 0.5,
        lambda x: F.interpolate(x, (4, x.shape[3] // 2), mode="area"),
        lambda x: x.relu() if x.shape[3] > 10 else x,
    ],
)
def test_a_number_from_the_old_size_is_refused_on_its_own_axis_only(last, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 2, 1), Apply(last)), torch.randn(4, 3, 12, 8)
    save(quantize(model, [torch.randn(32, 3, 8, 8)], 255), tmp_path / "qnn")
    qnn = load(tmp_path / "qnn")
    assert relative_error(freeze(qnn, input_shape=(3, 12, 8))(x), model(x)) < 0.03
    with pytest.raises(ValueError, match="from its input's size"):
        freeze(qnn, input_shape=(3, 8, 12))
