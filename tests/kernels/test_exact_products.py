"""The integer network's products off the CPU. They are plain torch, so a CPU runs them too."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lapis_snn.converters import freeze, quantize, to_snn, verify
from lapis_snn.ops.integer.reference import exact_product


class CoarseProducts(TorchDispatchMode):
    """Rounds the factors of each product to bfloat16, the least that a GPU can be set to keep."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.__name__.partition(".")[0]
        if name in ("mm", "bmm", "matmul", "linear") or name.startswith("conv"):
            self.seen.add(("conv" in name, arguments[0].dtype))
            arguments = [*(x.bfloat16().to(x.dtype) for x in arguments[:2]), *arguments[2:]]
        return function(*arguments, **options or {})


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16], ids=str)
@pytest.mark.parametrize("top", [1, 63, 255])
@pytest.mark.parametrize("taps", [1, 259, 9001])
def test_products_are_exact_in_bfloat16_and_far_past_float32s_whole_numbers(dtype, top, taps):
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    codes = torch.randint(top + 1, (2, 3, taps))
    weights = torch.randint(least, most + 1, (taps, 4))
    codes[:, 0], weights[:, 0], weights[:, 1] = top, least, most
    with CoarseProducts():
        found = exact_product(codes.byte(), weights.to(dtype), top)
    assert torch.equal(found, codes @ weights)


def convolutions():
    layers = (
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4),
    )
    return nn.Sequential(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(2048, 5)), (3, 32, 32)


def attention():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (5, 16)


@pytest.mark.parametrize("build", [convolutions, attention])
def test_off_the_cpu_a_network_needs_no_float64_product_and_no_convolution(build, monkeypatch):
    model, shape = build()
    x = torch.randn(4, *shape)
    net = freeze(quantize(model.eval(), [x], window=255))
    assert verify(net, to_snn(net), [x])
    expected = net(x)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    with torch.autocast("cpu"), CoarseProducts() as products:
        assert torch.equal(net(x), expected)
    assert products.seen == {(False, torch.float32)}
