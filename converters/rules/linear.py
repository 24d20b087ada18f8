"""Linear maps become integer synapses."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from lapis_snn import graph
from lapis_snn.converters.frontend.frames import Sliding
from lapis_snn.converters.frontend.translate import (
    Call,
    Traced,
    constant,
    expect,
    holding,
    layer_axis,
    translates,
)
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.lowering.membranes import Membrane, Signal
from lapis_snn.converters.lowering.terms import FEWEST_BITS_FOR_A_SHIFT, Codes, Synapses
from lapis_snn.converters.rules.rule import Form, Spikes, along, lowers, shape_after
from lapis_snn.nn import (
    LaplexLinear,
    QuantizedConv1d,
    QuantizedConv2d,
    QuantizedConv3d,
    QuantizedLinear,
)
from lapis_snn.nn.synapses import round_weights, under_each_weight

_CONV = (
    "in_channels out_channels kernel_size stride padding dilation groups bias weight_bits "
    "scaled_input"
)


@translates("linear")
def _linear(node: Node, input: Node, weight: Tensor, bias: Tensor | None = None) -> Call:
    layer_axis(input, -1)
    return linear_call(input, weight, bias)


@translates("matmul")
def _product_with_a_matrix(node: Node, input: Any, other: Any) -> Call | None:
    is_matrix = isinstance(other, Tensor) and other.dim() == 2
    return _linear(node, input, other.T) if is_matrix else None


@translates("addmm")
def _product_and_bias(node: Node, input: Any, mat1: Any, mat2: Any) -> Call | None:
    is_linear = isinstance(mat2, Tensor) and constant(input).shape == mat2.shape[1:]
    return _linear(node, mat1, mat2.T, input) if is_linear else None


def linear_call(input: Traced, weight: Tensor, bias: Tensor | None, role: str = "") -> Call:
    return Call(float_linear(weight, bias), [input], role)


def float_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    expect(constant(weight).dim() == 2, "its weight is not a matrix")
    layer = nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
    return holding(layer, weight=weight, bias=bias)


@translates("conv1d conv2d conv3d")
def convolution(
    node: Node,
    input: Node,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call:
    sliding = Sliding.over(input, constant(weight).dim() - 2)
    layer = sliding.layer("Conv")(
        weight.shape[1] * groups,
        len(weight),
        sliding.setting(weight.shape[2:], 1),
        sliding.setting(stride, 1),
        padding if isinstance(padding, str) else sliding.setting(padding, 0),
        sliding.setting(dilation, 1),
        groups,
        bias is not None,
        device="meta",
    )
    return sliding.call(holding(layer, weight=weight.reshape(layer.weight.shape), bias=bias))


@lowers(
    {
        QuantizedLinear: "in_features out_features bias weight_bits scaled_input",
        LaplexLinear: "in_features out_features bias kernels",
    },
    needs=lambda layer: [Spikes(-1)],
    gives=lambda layer, shape, x: Form.of("membrane", shape, -1),
    floats=[nn.Linear],
)
def linear(builder: Builder, name: str, layer: Any, x: Signal) -> Membrane:
    x = expect_codes(x)
    if x.shape[-1] != layer.in_features:
        raise ValueError(f"it takes {layer.in_features} features, but gets {list(x.shape)}")
    bits = getattr(layer, "weight_bits", 8)
    is_dense = isinstance(layer, QuantizedLinear)
    rounded = layer.rounded_weight() if is_dense else round_weights(layer.to_dense(), bits)
    step, zero_points = (along(part, -1, x.shape) for part in (x.step, x.zero_point))
    shape = (*x.shape[:-1], layer.out_features)
    channels = (*[1] * (len(shape) - 1), layer.out_features)
    weight = rounded.double() * step
    synapses = Synapses(
        name, x.node, weight, zero_points, bits, shape, channels, _keeps_grid(layer), graph.Linear
    )
    return _with_bias(synapses, layer.bias)


@lowers(
    dict.fromkeys((QuantizedConv1d, QuantizedConv2d, QuantizedConv3d), _CONV),
    needs=lambda layer: [Spikes(1, with_zero=any(layer._reversed_padding_repeated_twice))],
    gives=lambda layer, shape, x: Form.of("membrane", shape, 1),
    floats=[nn.Conv1d, nn.Conv2d, nn.Conv3d],
)
def _convolve(builder: Builder, name: str, layer: QuantizedConv2d, x: Signal) -> Membrane:
    x = expect_codes(x)
    if layer.padding_mode != "zeros":
        raise ValueError(f"only zero padding can be frozen, not {layer.padding_mode!r}")
    shape = shape_after(layer, x)
    axes = [1] * (len(shape) - 1)
    step, zero_points = (along(part, 0, x.shape) for part in (x.step, x.zero_point))
    # torch has already worked out "same" and "valid" here, last axis first.
    around = layer._reversed_padding_repeated_twice
    padding_codes = zero_points.clamp(0, x.node.coding.top)
    if any(around) and (padding_codes != zero_points).any():
        raise ValueError("it pads with zeros, but no code of its input stands for 0")
    geometry = {
        "stride": list(layer.stride),
        "padding": [list(around[at : at + 2]) for at in range(len(around) - 2, -1, -2)],
        "dilation": list(layer.dilation),
        "groups": layer.groups,
        "padding_codes": padding_codes.to(torch.uint8),
    }
    synapses = Synapses(
        name,
        x.node,
        layer.rounded_weight().double() * under_each_weight(step, layer),
        under_each_weight(zero_points, layer),
        layer.weight_bits,
        shape,
        (layer.out_channels, *axes),
        _keeps_grid(layer),
        graph.Conv,
        geometry,
    )
    return _with_bias(synapses, layer.bias)


def _keeps_grid(layer: nn.Module) -> bool:
    """Calibration chose each integer weight with care, and few bits cannot afford another grid."""
    calibrated = getattr(layer, "scaled_input", False)
    return calibrated or getattr(layer, "weight_bits", 8) < FEWEST_BITS_FOR_A_SHIFT


def expect_codes(x: Signal) -> Codes:
    if not isinstance(x, Codes):
        raise ValueError("synapses carry spikes, but it gets a membrane; put a Quantizer before it")
    return x


def _with_bias(synapses: Synapses, bias: Tensor | None) -> Membrane:
    membrane = Membrane.of(synapses.name, synapses.shape, synapses)
    if bias is not None:
        membrane.bias = bias.double().view(synapses.channels)
    return membrane
