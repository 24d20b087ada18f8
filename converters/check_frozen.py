"""`freeze`'s check of its result against the QNN."""

import warnings

import torch
from torch import Tensor, nn

from lapis_snn.common.text import printable
from lapis_snn.converters.compare import fired_early
from lapis_snn.converters.deviation import Deviation
from lapis_snn.converters.float_layers import unlike_its_trace
from lapis_snn.graph import IntegerNetwork
from lapis_snn.nn import Quantizer
from lapis_snn.nn.network import Layer, QuantizedNetwork
from lapis_snn.nn.signature import tensors_in

_VALUES_CHECKED, _MOST_SAMPLES, _TRACED_SAMPLES = 2**16, 16, 4
# Inside attention or a model's own forward, a rounding that tips cannot be told from a small error.
_SMALL_ERROR, _GROSS_ERROR = 0.02, 0.25


def check_trace(model: nn.Module, traced: QuantizedNetwork) -> None:
    """Refuse a QNN whose own forward does more than its trace, such as a write through a view."""
    x = traced.example(_TRACED_SAMPLES)[""]
    for found, expected in zip(tensors_in(traced(x)), tensors_in(model(x.clone())), strict=True):
        deviation = Deviation()
        deviation.add(expected, found)
        if deviation.error([]) > _GROSS_ERROR:
            raise unlike_its_trace(model)


def check_frozen(qnn: QuantizedNetwork, frozen: IntegerNetwork) -> None:
    """Refuse a network in which a layer of neurons, or a result, departs from the QNN's.

    One rounding that tips would tip more in every later layer. So each layer of the QNN is fed
    the frozen network's codes, and answers only for its own error, beyond one code. What a
    rounding may explain, inside attention or of few weight bits, gets only a warning.
    """
    widest = max(node.neurons for node in frozen)
    x = qnn.example(max(1, min(_MOST_SAMPLES, _VALUES_CHECKED // widest)))
    outputs = dict(zip(frozen.signature.outputs, qnn.signature.outputs, strict=True))
    early = fired_early({node.name: node.inputs for node in frozen}, qnn.names)
    codes, results = {}, {}
    for node, value in frozen.trace(x):
        if node.name in outputs:
            results[outputs[node.name]] = value
        elif node.grid is not None and node.name not in early:
            codes[node.name] = value
    behind_attention: set[str] = set()
    departures: list[str] = []
    doubts: list[str] = []

    def judge(name: str, found: Tensor, value: Tensor, slack: Tensor | int) -> None:
        excess = ((found - value).abs() - slack).clamp(min=0)
        error = (excess.norm() / torch.maximum(found.norm(), value.norm())).item()
        may_tip = name in behind_attention
        if error > (_GROSS_ERROR if may_tip else _SMALL_ERROR):
            is_rounding = may_tip or error <= _GROSS_ERROR
            (doubts if is_rounding else departures).append(f"{error:.0%} in {printable(name)}")

    def follow(layer: Layer, value: Tensor) -> Tensor:
        name, module, inputs = layer
        if getattr(module, "role", "") == "attention" or behind_attention.intersection(inputs):
            behind_attention.add(name)
        if isinstance(module, Quantizer) and name in codes:
            scale, zero_point = module.grid
            found = (codes.pop(name).float() - zero_point) * scale
            # A value that tips out of a dead zone jumps across all of it.
            judge(name, found, value, scale * (1 + getattr(module, "dead_zone", 0)))
            behind_attention.discard(name)
            return found
        if name in results:
            judge(name, results[name], value, 0)
        return value

    with qnn.hooked(follow):
        qnn(x)
    if departures:
        raise ValueError(
            f"the integer network would depart from the QNN, by {', '.join(departures)}; give the "
            "layers before that more weight bits, or replace their activation"
        )
    if doubts:
        warnings.warn(
            f"freeze departs from the QNN, by {', '.join(doubts)}, perhaps by rounding "
            "alone; compare shows what it costs on your data",
            stacklevel=4,
        )
