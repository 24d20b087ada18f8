"""Whole jobs on a device, as a user would run them. Each says what it found, or raises."""

import copy
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor, nn

from lapis_snn import apply_uncert
from lapis_snn.converters import freeze, quantize, to_snn, verify
from lapis_snn.datasets import load_split
from lapis_snn.graph.runner import IntegerNetwork
from lapis_snn.models import lapis_vit
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.training import RECIPES, distill, evaluate, train

#: Float models by their kind: a CNN, and a transformer layer with each kind of attention.
KINDS = ("CNN", "lapis", "dot")


def expect(holds: object, found: str) -> str:
    if not holds:
        raise AssertionError(found)
    return found


def train_in_mixed_precision(device: str) -> str:
    accuracy = evaluate(_trained(device), load_split("digits", train=False)).accuracy
    return expect(accuracy > 0.8, f"{accuracy:.1%} of the digits after 3 epochs")


def quantize_float_models(device: str) -> str:
    errors = [_error(_quantized(kind, device), *_float_model(kind, device)) for kind in KINDS]
    return expect(all(x < 0.15 for x in errors), f"off float by at most {max(errors):.1%}")


def freeze_and_compare_with_the_cpu(device: str) -> str:
    values = sum(_equal_to_cpu(net, x) for net, x in _integer_networks(device))
    return f"{values:,} values equal the CPU's, with TF32 and autocast on"


def verify_spikes(device: str) -> str:
    proofs = [verify(net, to_snn(net), [x[:8]]) for net, x in _integer_networks(device)]
    for proof in proofs:
        expect(proof, str(proof))
    return f"0 mismatches in {sum(proof.values for proof in proofs):,} values"


def distill_spoiled_weights(device: str) -> str:
    model, x = _float_model("CNN", device)
    qnn = copy.deepcopy(_quantized("CNN", device))
    for layer in qnn.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.weight.shape[1] > 1:
            layer.weight.data *= 0.97
    trained = distill(qnn, model, x.split(32), epochs=4)
    before, after = (_error(network, model, x) for network in (qnn, trained))
    return expect(after < before / 2, f"off float by {before:.1%} before, and {after:.1%} after")


def merge_tokens(device: str) -> str:
    net, x = freeze(_trained(device)).to(device), _digits(device)[:8]
    kept = apply_uncert(net, keep=0.5, mode="merge").kept(x)
    share = torch.stack(list(kept.values())).float().mean().item()
    expect(share == 0.5, f"{share:.0%} of the tokens were kept, not half")
    _equal_to_cpu(net, x)
    proof = verify(net, to_snn(net), [x])
    return expect(proof, f"equal to the CPU, and {proof}")


def run_in_host(host: str, device: str) -> str:
    """A converted SNN in the host's neurons, and a backward pass through its Lapis attention."""
    ours = importlib.import_module(f"lapis_snn.neurons.{host}")
    net, x = freeze(_trained(device)).to(device), _digits(device)[:4]
    hosted = ours.ConvertedNetwork(to_snn(net)).to(device)
    with torch.no_grad():
        logits = [hosted(x) for _ in range(hosted.steps)][-1]
    expect(torch.equal(logits, net(x)), "its logits are not the integer network's")

    attention = ours.LapisAttention(32, num_heads=2).to(device)
    shape = (4, 8, 32, 5, 5) if host == "spikingjelly" else (4, 8, 25, 32)
    spikes = torch.rand(shape, device=device).round().requires_grad_()
    (gradient,) = torch.autograd.grad(attention(spikes).sum(), spikes)
    expect(gradient.isfinite().all() and gradient.any(), "its attention gives no finite gradient")
    return f"the same logits after {hosted.steps} steps, and a finite gradient"


@cache
def _trained(device: str) -> nn.Module:
    torch.manual_seed(0)
    qnn = lapis_vit("tiny", image_size=8, channels=1, classes=10).to(device)
    train(qnn, load_split("digits", train=True), replace(RECIPES["digits"], epochs=3), amp=True)
    return qnn


def _digits(device: str) -> Tensor:
    split = load_split("digits", train=False)
    return torch.stack([split[i][0] for i in range(256)]).to(device)


@cache
def _float_model(kind: str, device: str) -> tuple[nn.Module, Tensor]:
    """With random weights, and its inputs. The CNN's head is too wide for one float32 sum."""
    torch.manual_seed(0)
    if kind != "CNN":
        layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        return layer.eval().to(device), torch.randn(256, 9, 16).to(device)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.SiLU()),
        *(nn.Conv2d(16, 24, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(24 * 7 * 7, 10)),
    )
    return model.eval().to(device), _digits(device)


@cache
def _quantized(kind: str, device: str) -> QuantizedNetwork:
    model, x = _float_model(kind, device)
    return quantize(model, [x], window=127, attention="dot" if kind == "dot" else "lapis")


def _integer_networks(device: str) -> Iterator[tuple[IntegerNetwork, Tensor]]:
    for kind in KINDS:
        yield freeze(_quantized(kind, device)).to(device), _float_model(kind, device)[1][:16]
    yield freeze(_trained(device)).to(device), _digits(device)[:16]


@torch.no_grad()
def _error(qnn: nn.Module, model: nn.Module, x: Tensor) -> float:
    """As a share of what varies between the samples."""
    expected = model(x)
    return ((qnn(x) - expected).norm() / (expected - expected.mean(0)).norm()).item()


def _equal_to_cpu(net: IntegerNetwork, x: Tensor) -> int:
    """Compare every layer's output, and count the values."""
    on_cpu = list(copy.deepcopy(net).cpu().trace(x.cpu()))
    with _coarsest_products(x.device):
        for (node, found), (_, expected) in zip(net.trace(x), on_cpu, strict=True):
            expect(found.device == x.device, f"{node.name} ran on {found.device}")
            expect(torch.equal(found.cpu(), expected), f"{node.name} differs from the CPU's")
    return sum(output.numel() for _, output in on_cpu)


@contextmanager
def _coarsest_products(device: torch.device) -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type):
            yield
    finally:
        torch.set_float32_matmul_precision(before)
