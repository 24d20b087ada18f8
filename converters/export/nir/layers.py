"""The NIR node of each layer, and the shape of its output."""

import math
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lapis_snn.common.copies import copy_of
from lapis_snn.hosts.spike_levels import check_binary
from lapis_snn.nn import LaplexLinear
from lapis_snn.ops.laplex.reference import check_dense_size

# NIR's time is continuous. This is the step that snntorch's importer assumes, in seconds.
DT = 1e-4

Shape = tuple[int, ...]
Mapped = tuple[Any, Shape]


def array(values: Tensor | float, shape: Sequence[int] | None = None) -> np.ndarray:
    values = torch.as_tensor(values).detach().cpu().float()
    if not values.isfinite().all():
        raise ValueError("it holds NaN or infinity; training has diverged")
    return (values if shape is None else values.expand(*shape)).numpy().copy()


def cuba(
    nir: ModuleType,
    current_decay: Tensor,
    voltage_decay: Tensor,
    threshold: Tensor | float | None,
    shape: Sequence[int],
) -> Any:
    """Neurons that lose these shares of current and voltage each step, and take input unscaled."""
    synapse, membrane = _steps(current_decay, shape), _steps(voltage_decay, shape)
    fields = {"tau_syn": synapse * DT, "tau_mem": membrane * DT, "w_in": synapse, "r": membrane}
    if threshold is None:
        return nir.CubaLI(v_leak=0 * membrane, **fields)
    return nir.CubaLIF(v_leak=0 * membrane, v_threshold=array(threshold, shape), **fields)


def _steps(decay: Tensor | float, shape: Sequence[int]) -> np.ndarray:
    """The time constant, in steps. In float64, importers recover the decay to the last bit."""
    decays = array(decay, shape).astype(np.float64)
    if (decays <= 0).any():
        raise ValueError("without a leak its time constant would be infinite; give it a small leak")
    return 1 / decays


def _lif(
    nir: ModuleType, decay: Tensor | float, gain: float, threshold: Tensor | float, shape: Shape
) -> Mapped:
    if not torch.as_tensor(decay).any():
        return nir.IF(np.full(shape, gain / DT), array(threshold, shape)), shape
    steps = _steps(decay, shape)
    fields = {"tau": steps * DT, "r": steps * gain, "v_threshold": array(threshold, shape)}
    return nir.LIF(v_leak=0 * steps, **fields), shape


def _weights(weight: Tensor) -> np.ndarray:
    if not weight.any():
        raise ValueError("all its weights are zero; train it further, or remove it")
    return array(weight)


def _linear(nir: ModuleType, layer: nn.Linear | LaplexLinear, shape: Shape) -> Mapped:
    if shape != (layer.in_features,):
        raise ValueError(f"it takes [{layer.in_features}], but gets {list(shape)}")
    way_out = "NIR stores every weight, so make the layer smaller"
    check_dense_size(layer.out_features, layer.in_features, way_out)
    weight = _weights(layer.to_dense() if isinstance(layer, LaplexLinear) else layer.weight)
    node = nir.Linear(weight) if layer.bias is None else nir.Affine(weight, array(layer.bias))
    return node, (layer.out_features,)


def _convolution(nir: ModuleType, layer: Any, shape: Shape) -> Mapped:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str) or layer.groups != 1:
        raise ValueError("give it one group, and its padding as a number of zeros")
    weight, is_1d = layer.weight, layer.weight.dim() == 3
    convolve = F.conv1d if is_1d else F.conv2d
    geometry = layer.stride, layer.padding, layer.dilation
    _check_axes(shape, "CL" if is_1d else "CHW")
    after = tuple(convolve(weight.new_zeros(1, *shape), weight, None, *geometry).shape[1:])
    bias = array(0 if layer.bias is None else layer.bias, [layer.out_channels])
    if is_1d:
        return nir.Conv1d(shape[1], _weights(weight), *(x[0] for x in geometry), 1, bias), after
    node = nir.Conv2d(shape[1:], _weights(weight), *geometry, 1, bias)
    if tuple(node.output_type["output"]) != after:
        if sum(layer.kernel_size) % 2:
            raise ValueError(
                f"nir misreads the shape behind a kernel of {layer.kernel_size}; "
                "make both of its sides odd, or both even"
            )
        weight, padding = square(weight, layer.padding, layer.dilation)
        node = nir.Conv2d(shape[1:], array(weight), layer.stride, padding, layer.dilation, 1, bias)
    return node, after


def square(
    weight: Tensor, padding: Sequence[int], dilation: Sequence[int]
) -> tuple[Tensor, tuple[int, ...]]:
    """The same convolution, with zeros around its kernel and as much more padding.

    nir 1.0.8 takes a kernel's height for its width too, also when it checks a file that it reads.
    """
    rows, columns = margins = [(max(weight.shape[2:]) - side) // 2 for side in weight.shape[2:]]
    wider = (
        own + margin * gap for own, margin, gap in zip(padding, margins, dilation, strict=True)
    )
    return F.pad(weight, (columns, columns, rows, rows)), tuple(wider)


def _average_pool(nir: ModuleType, layer: nn.AvgPool2d, shape: Shape) -> Mapped:
    if layer.ceil_mode or layer.divisor_override or not layer.count_include_pad:
        raise ValueError("leave ceil_mode, count_include_pad and divisor_override as they come")
    settings = (layer.kernel_size, layer.stride, layer.padding)
    node = nir.AvgPool2d(*(np.broadcast_to(setting, 2).copy() for setting in settings))
    _check_axes(shape, "CHW")
    after = tuple(F.avg_pool2d(torch.zeros(shape), *settings).shape)
    node.input_type, node.output_type = {"input": np.array(shape)}, {"output": np.array(after)}
    return node, after


def _flatten(nir: ModuleType, layer: nn.Flatten, shape: Shape) -> Mapped:
    if (layer.start_dim, layer.end_dim) != (1, -1):
        raise ValueError("only Flatten(1, -1), of a whole sample, can be written")
    node = nir.Flatten({"input": np.array(shape)}, 0, -1) if len(shape) > 1 else None
    return node, (math.prod(shape),)


def _check_axes(shape: Shape, axes: str) -> None:
    if len(shape) != len(axes):
        raise ValueError(f"it takes [{', '.join(axes)}], but gets {list(shape)}")


def _check_snntorch(neuron: Any) -> None:
    if neuron.reset_mechanism != "zero":
        raise ValueError('NIR resets to a fixed voltage; train with reset_mechanism="zero"')
    if neuron.inhibition or neuron.state_quant or (neuron.graded_spikes_factor != 1).any():
        raise ValueError("NIR has no inhibition, state_quant or graded spikes; train without them")
    check_binary(neuron.spike_grad, "NIR's neurons give only those")


def _leaky(nir: ModuleType, neuron: Any, shape: Shape) -> Mapped:
    _check_snntorch(neuron)
    return _lif(nir, 1 - neuron.beta.clamp(0, 1), 1, neuron.threshold, shape)


def _check_prompt_reset(neuron: Any) -> None:
    if neuron.reset_delay:
        raise ValueError("its late reset drops a step of input; train with reset_delay=False")


def _recurrent_leaky(nir: ModuleType, neuron: Any, shape: Shape) -> Mapped:
    mapped = _leaky(nir, neuron, shape)
    _check_prompt_reset(neuron)
    return mapped


def _recurrent_synaptic(nir: ModuleType, neuron: Any, shape: Shape) -> Mapped:
    mapped = _synaptic(nir, neuron, shape)
    probe = type(neuron)(0.5, 0.5, all_to_all=False, reset_mechanism="zero", reset_delay=False)
    if probe(torch.full([1], 2.0), *torch.zeros(3, 1))[-1].any():
        warnings.warn(
            "this snntorch's RSynaptic resets a step late even with reset_delay=False, and NIR "
            "resets at once. The file equals a model that does `mem = mem * (1 - spk)` after each "
            "call of the neuron; if yours does not, add that line and fine-tune it",
            stacklevel=6,
        )
    return mapped


def feedback(nir: ModuleType, neuron: Any, shape: Shape) -> tuple[Any, np.ndarray | None]:
    """The synapses from snntorch's recurrent neurons onto themselves, and apart from them the bias.

    An importer has no last step in its first, and would leave a bias out there.
    """
    layer = neuron.recurrent
    if isinstance(layer, nn.Linear | nn.Conv2d):
        unbiased = copy_of(layer)
        unbiased.bias = None
        node, after = LAYERS[f"torch.{type(layer).__name__}"](nir, unbiased, shape)
        if after != shape:
            raise ValueError(f"its feedback gives {list(after)}, but it gets {list(shape)}")
        return node, None if layer.bias is None else array(layer.bias)
    weights = array(layer.V, shape).reshape(shape[0], -1)
    if len(shape) not in (1, 3) or (weights != weights[:, :1]).any():
        raise ValueError("give it a flat input, or an image and one V for each channel")
    return by_channel(nir, weights[:, 0], None, shape), None


def by_channel(nir: ModuleType, gains: np.ndarray, bias: np.ndarray | None, shape: Shape) -> Any:
    """A node that scales each channel, and adds to it. Importers lack NIR's ``Scale``."""
    check_dense_size(len(gains), len(gains), "NIR stores every weight, so make the layer smaller")
    weight = np.diag(gains)
    if len(shape) == 1:
        return nir.Linear(weight) if bias is None else nir.Affine(weight, bias)
    bias = 0 * gains if bias is None else bias
    return nir.Conv2d(shape[1:], weight[..., None, None], (1, 1), (0, 0), (1, 1), 1, bias)


def _synaptic(nir: ModuleType, neuron: Any, shape: Shape) -> Mapped:
    _check_snntorch(neuron)
    _check_prompt_reset(neuron)
    current, voltage = (1 - keep.clamp(0, 1) for keep in (neuron.alpha, neuron.beta))
    return cuba(nir, current, voltage, neuron.threshold, shape), shape


def _lif_node(nir: ModuleType, neuron: Any, shape: Shape) -> Mapped:
    if neuron.v_reset != 0:
        raise ValueError("only a reset to zero can be written; train with v_reset=0.0")
    check_binary(neuron.surrogate_function, "NIR's neurons give only those")
    # spikingjelly fires on a tie, and NIR only above its threshold.
    threshold = torch.tensor(float(neuron.v_threshold)).nextafter(torch.tensor(-math.inf))
    decay = (
        neuron.w.sigmoid().item() if hasattr(neuron, "w") else 1 / getattr(neuron, "tau", math.inf)
    )
    gain = decay if getattr(neuron, "decay_input", False) else 1
    return _lif(nir, decay, gain, threshold, shape)


_ANN_LAYERS: dict[str, Callable[..., Mapped]] = {
    "Linear": _linear,
    "Conv1d": _convolution,
    "Conv2d": _convolution,
    "AvgPool2d": _average_pool,
    "Flatten": _flatten,
}
LAYERS: dict[str, Callable[..., Mapped]] = {
    "lapis_snn.LaplexLinear": _linear,
    **{
        f"{host}.{name}": x for host in ("torch", "spikingjelly") for name, x in _ANN_LAYERS.items()
    },
    "snntorch.Leaky": _leaky,
    "snntorch.Synaptic": _synaptic,
    "snntorch.RLeaky": _recurrent_leaky,
    "snntorch.RSynaptic": _recurrent_synaptic,
    **{
        f"spikingjelly.{mode}{name}": _lif_node
        for mode in ("", "MultiStep")
        for name in ("LIFNode", "IFNode", "ParametricLIFNode")
    },
}
