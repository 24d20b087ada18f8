"""Plain layers in the place of Brevitas's, which cannot be traced.

Each quantiser is read by asking it: its thresholds are found by bisection, so that every rounding
mode, range and zero point is kept, down to the rounding of its own floats.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Inputs, call_with, map_tensors
from lapis_snn.common.extras import require
from lapis_snn.converters.frontend.record import Place
from lapis_snn.converters.frontend.staircases import least_inputs
from lapis_snn.converters.frontend.translate import Unconvertible, expect, holding
from lapis_snn.converters.rules.exact import Rounding
from lapis_snn.functional.coding import MAX_WINDOW

# The name of the layer that holds the integer weights, within its stand-in.
SYNAPSES = "synapses"

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_RISING = ("Identity", "ReLU", "ReLU6", "Hardtanh", "Sigmoid", "Tanh")
# The share of a layer's largest sum by which float32 may miss it, and twice what chance puts
# that near to a threshold at 8 bits.
_NOISE, _MANY_TIES = 1e-6, 1e-3
_SHUFFLED_SAMPLES = 16


class StandIns:
    """Runs a private copy of a model on an example, and then replaces its layers.

    Attributes:
        bits: Of the weights, by the path of their layer.
        faults: The layers that cannot be kept exactly, and why.
        ties: For each quantiser that has many, the share of its codes that floats' noise decides.
    """

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        self.qnn = require("brevitas.nn", "brevitas")
        self.bits: dict[str, int] = {}
        self.faults: list[tuple[Place, str]] = []
        self.ties: dict[str, float] = {}
        self.paths = {module: path for path, module in model.named_modules()}
        self.calls: dict[nn.Module, list[tuple[Any, Any]]] = defaultdict(list)
        proxy = require("brevitas.proxy.quant_proxy", "brevitas").QuantProxyFromInjector
        hooks = [
            x.register_forward_hook(self._note) for x in model.modules() if isinstance(x, proxy)
        ]
        # A scale that follows the data shows in the second run, and ties in the third.
        for change in (torch.clone, lambda x: 0.3 * x, _shuffled):
            call_with(model, map_tensors(change, example))
        for hook in hooks:
            hook.remove()

    def replace(self, module: nn.Module, path: str = "") -> nn.Module:
        if not any(kind.__module__.startswith("brevitas.nn") for kind in type(module).__mro__):
            for name, child in module._modules.items():
                if child is not None:
                    module._modules[name] = self.replace(child, f"{path}.{name}".lstrip("."))
            return module
        try:
            is_changed = not type(module).forward.__module__.startswith("brevitas.")
            expect(
                not is_changed and not module._forward_hooks,
                "it has a forward or a hook of its own",
            )
            return self._stand_in(module, path)
        except _NeverCalled:
            return module
        except Unconvertible as reason:
            self.faults.append((Place(path, module), str(reason)))
            return module

    def _note(self, proxy: nn.Module, inputs: Any, output: Any) -> None:
        self.calls[proxy].append((inputs[0], output))

    def _stand_in(self, layer: Any, path: str) -> nn.Module:
        qnn = self.qnn
        if isinstance(layer, qnn.QuantUpsample | qnn.QuantUpsamplingNearest2d):
            expect(layer.mode == "nearest", "it rounds what it interpolates; use nn.Upsample")
            return nn.Upsample(layer.size, layer.scale_factor)
        if isinstance(layer, qnn.TruncAvgPool2d):
            names = "kernel_size stride padding ceil_mode count_include_pad divisor_override"
            pool: nn.Module = nn.AvgPool2d(*(getattr(layer, name) for name in names.split()))
            return _chain(pool=pool, act_quant=self._truncation(layer.trunc_quant))
        if isinstance(layer, qnn.TruncAdaptiveAvgPool2d):
            pool = nn.AdaptiveAvgPool2d(layer.output_size)
            return _chain(pool=pool, act_quant=self._truncation(layer.trunc_quant))
        if hasattr(layer, "act_quant"):
            before, after = self._rounding(layer.input_quant), self._rounding(layer.act_quant)
            return _chain(input_quant=before, act_quant=after)
        known = (qnn.QuantEltwiseAdd, qnn.QuantCat, nn.Linear, *_CONVOLUTIONS)
        expect(isinstance(layer, known), f"{type(layer).__name__} has no exact spiking form")
        before, after = self._rounding(layer.input_quant), self._rounding(layer.output_quant)
        if not hasattr(layer, "weight"):
            return (_Cat if isinstance(layer, qnn.QuantCat) else _Add)(before, after)
        return _chain(input_quant=before, **self._synapses(layer, path), output_quant=after)

    def _given_by(self, proxy: Any) -> Any:
        """What a quantiser gave for the example, if that is integers in a fixed scale."""
        if not self.calls[proxy]:
            raise _NeverCalled
        first, *others = (output for _, output in self.calls[proxy])
        expect(
            type(first).__name__ == "IntQuantTensor",
            "it does not quantise to integers in one scale",
        )
        alike = all(
            torch.equal(x.scale, first.scale) and torch.equal(x.zero_point, first.zero_point)
            for x in others
        )
        expect(alike, "its scale changes with the data; use a static quantiser")
        return first

    def _synapses(self, layer: Any, path: str) -> dict[str, nn.Module]:
        expect(layer.weight_quant.is_quant_enabled, "its weights are not quantised")
        weight = self._given_by(layer.weight_quant)
        scale, whole = weight.scale, weight.value / weight.scale
        expect(whole.allclose(whole.round(), 0, 1e-3), "its weights' zero point is no whole number")
        expect(whole.min() > -128.5 and whole.max() < 127.5, "its weights must lie in -128..127")
        if scale.numel() > 1:
            by_channel = (
                scale.dim() == whole.dim()
                and scale.numel() == scale.shape[layer.output_channel_dim]
            )
            expect(by_channel, "its weights need one scale, or one for each output channel")
        scale = scale.flatten().repeat(layer.out_channels // scale.numel())
        bias = layer.bias
        if bias is not None and layer.bias_quant.is_quant_enabled:
            bias = self._given_by(layer.bias_quant).value
        self.bits[path] = int(weight.bit_width)

        if isinstance(layer, nn.Linear):
            plain: nn.Module = nn.Linear(
                layer.in_features, layer.out_features, bias is not None, device="meta"
            )
        else:
            same = getattr(layer, "is_same_padded_strided", False)
            expect(not same, 'padding="same" with a stride is not supported; pad before it')
            kind = next(kind for kind in _CONVOLUTIONS if isinstance(layer, kind))
            names = (
                "in_channels out_channels kernel_size stride padding dilation groups padding_mode"
            )
            names += " output_padding" * layer.transposed
            settings = {name: getattr(layer, name) for name in names.split()}
            plain = kind(**settings, bias=bias is not None, device="meta")
        holding(plain, weight=whole.round(), bias=None if bias is None else bias / scale)
        return {SYNAPSES: plain, "scale": _Times(scale.view(-1, *[1] * (whole.dim() - 2)))}

    def _rounding(self, proxy: Any) -> nn.Module:
        fused = proxy.fused_activation_quant_proxy
        if fused is None:
            return nn.Identity()
        if not proxy.is_quant_enabled:
            return fused.activation_impl
        given = self._given_by(proxy)
        read = self.calls[proxy][-1][0]
        if (share := _ties(lambda x: fused(x)[0], getattr(read, "value", read))) > _MANY_TIES:
            self.ties[self.paths[proxy].rpartition(".")[0]] = share
        if type(fused.activation_impl).__name__ in _RISING:
            return _bisected(lambda x: fused(x)[0], given)
        rounding = _bisected(lambda x: fused.tensor_quant(x)[0], given)
        return _chain(function=fused.activation_impl, act_quant=rounding)

    def _truncation(self, proxy: Any) -> nn.Module:
        if not proxy.is_quant_enabled or not self.calls[proxy]:
            return nn.Identity()
        given, read = self._given_by(proxy), self.calls[proxy][0][0]
        settings = read.scale, read.zero_point, read.bit_width, read.signed
        return _bisected(lambda x: proxy.tensor_quant(x, *settings)[0], given)


class _NeverCalled(Exception):
    """The layer does not run, as a head for training does not."""


def _shuffled(x: Tensor) -> Tensor:
    """More samples like ``x``, of its own values."""
    shape, random = (_SHUFFLED_SAMPLES, *x.shape[1:]), torch.Generator().manual_seed(0)
    return x.take(torch.randint(x.numel(), shape, generator=random))


def _ties(quantize: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The share of ``x`` that misses a threshold by noise alone. An exact hit has a rule."""

    def tips(nudge: Tensor) -> Tensor:
        return quantize(x - nudge) != quantize(x + nudge)

    noise = _NOISE * x.abs().max()
    count = int((tips(noise) & ~tips(x.abs() * 2**-23 + noise * 2**-20)).sum())
    return count / x.numel() if count > 2 else 0.0


def _bisected(quantize: Callable[[Tensor], Tensor], given: Any) -> Rounding:
    """The `Rounding` that does what the rising function ``quantize`` does."""
    expect(
        2 ** int(given.bit_width) - 1 <= MAX_WINDOW,
        f"it has {int(given.bit_width)} bits, and a window holds 8",
    )
    # A learned scale may end up negative, which mirrors the codes and leaves their values.
    scale, _ = torch.broadcast_tensors(given.scale.detach().abs(), given.zero_point)
    if scale.dim() == given.value.dim():
        expect(len(scale) == 1, "its scale differs from sample to sample")
        scale = scale[0]

    def whole(x: Tensor) -> Tensor:
        return quantize(x.float()) / scale

    far = (scale.double() * 2**12).clamp(min=64)
    ends = whole(torch.stack([-far, far]))
    expect(ends.allclose(ends.round(), 0, 1e-3), "its zero point is no whole number")
    lowest, highest = ends.round()
    window = max(1, int((highest - lowest).max()))
    wanted = lowest + torch.arange(1, window + 1).view(-1, *[1] * scale.dim())
    levels = least_inputs(lambda x: whole(x).round() >= wanted, far.expand_as(wanted))
    between = (wanted - 0.5) * scale
    expect(
        all(torch.equal(whole(between), whole(between)) for _ in range(8)), "it rounds at random"
    )
    return Rounding(levels.movedim(0, -1), scale.double(), -lowest.long())


def _chain(**parts: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(parts))


class _Times(nn.Module):
    def __init__(self, factor: Tensor) -> None:
        super().__init__()
        self.factor = factor.detach()

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor


class _Add(nn.Module):
    def __init__(self, input_quant: nn.Module, output_quant: nn.Module) -> None:
        super().__init__()
        self.input_quant, self.output_quant = input_quant, output_quant

    def forward(self, input: Any, other: Any) -> Tensor:
        return self.output_quant(self.input_quant(input) + self.input_quant(other))


class _Cat(_Add):
    def forward(self, tensor_list: Any, dim: Any = 1) -> Tensor:
        return self.output_quant(torch.cat([self.input_quant(x) for x in tensor_list], dim))
