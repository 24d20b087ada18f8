"""A QNN that Brevitas trained, as an integer network with the same integers."""

import copy
import re
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import (
    Inputs,
    call_with,
    count_samples,
    cpu_by_default,
    inputs_of,
    take_samples,
    to_device,
)
from lapis_snn.common.copies import copy_of
from lapis_snn.converters.freeze import lower
from lapis_snn.converters.frontend.brevitas import SYNAPSES, StandIns
from lapis_snn.converters.frontend.prepare import unwrapped, uses_brevitas
from lapis_snn.converters.frontend.trace import trace
from lapis_snn.converters.lowering.builder import Builder
from lapis_snn.converters.passes.round_weights import quantized_twin
from lapis_snn.converters.rules import RULES, own_layers
from lapis_snn.converters.rules.exact import Rounding, WholeSynapses
from lapis_snn.datasets.model_data import carry_over
from lapis_snn.graph import IntegerNetwork
from lapis_snn.nn import wiring
from lapis_snn.nn.network import Layer, QuantizedNetwork, unused
from lapis_snn.nn.norm import Norm
from lapis_snn.nn.pointwise import Pointwise
from lapis_snn.nn.text import Embedding

_MOVES = (wiring.Reshape, wiring.Permute, wiring.Take, wiring.Slice, nn.Dropout)
# Far more than the few codes that the rounding of floats decides can bring about.
_LARGEST_ERROR = 0.2


@torch.no_grad()
def from_brevitas(model: nn.Module, example: Inputs) -> IntegerNetwork:
    """Keep a Brevitas network's integer weights, biases, scales, widths and roundings.

    Each quantiser becomes a layer of neurons with a window of its own, under its path in the
    model. The model is left as it is, and is read as in evaluation mode. Whatever cannot be kept
    exactly is listed by path in one ``ValueError``.

    Args:
        example: A batch of inputs. It gives their shape, and the result is checked on it.

    Returns:
        The integer network, on the CPU, for `to_snn`.
    """
    if not isinstance(model, nn.Module) or not uses_brevitas(model):
        raise ValueError(
            f"{type(model).__name__} has no layer of Brevitas; quantize converts a float model"
        )
    with cpu_by_default(), torch.autocast("cpu", enabled=False):
        example = to_device(next(inputs_of([example])), torch.device("cpu"))
        if not count_samples(example):
            raise ValueError("example holds no sample; pass a batch of inputs")
        model = copy_of(unwrapped(model)).cpu().float().eval()
        expected = _values(call_with(model, example))
        stand_ins, title = StandIns(model, example), f"cannot keep {type(model).__name__} exactly:"
        plain = stand_ins.replace(model)
        _refuse(title, [f"{place}: {reason}" for place, reason in stand_ins.faults])
        three = take_samples(example, torch.arange(3) % count_samples(example))
        network = _with_exact_layers(trace(plain, three, own_layers()), stand_ins.bits, title)
        for keyword in network.signature.inputs:
            network = _coding_its_input(network, keyword, three[keyword] if keyword else three)
        integer_net = lower(network, Builder(exact=True))
        found = _values(integer_net(example))
    ties = stand_ins.ties and _explain_ties(stand_ins.ties)
    if (
        found.shape != expected.shape
        or not (found - expected).norm() <= _LARGEST_ERROR * expected.norm()
    ):
        raise ValueError(
            f"{title} {ties}"
            if ties
            else f"{type(model).__name__} does not compute what its trace does; look for "
            "randomness, state kept between calls, or code that reads a QuantTensor's scale"
        )
    if ties:
        warnings.warn(f"{title} {ties}", stacklevel=3)
    carry_over(model, integer_net)
    return integer_net


def _explain_ties(shares: dict[str, float]) -> str:
    listed = ", ".join(f"{share:.1%} in {path}" for path, share in shares.items())
    return (
        f"some of its sums are ties, which lie right on a threshold ({listed}). The rounding of "
        "Brevitas's floats decides those, while integers follow the quantiser's rule, so some "
        "samples get another result. Scales that are powers of two, or a batch norm, end this"
    )


def _values(result: Any) -> Tensor:
    """All of a model's results in a row."""
    if isinstance(result, Tensor) or hasattr(result, "bit_width"):
        return getattr(result, "value", result).flatten()
    parts = result.values() if isinstance(result, dict) else result
    return torch.cat([_values(x) for x in parts if x is not None])


def _refuse(title: str, faults: list[str]) -> None:
    if faults:
        raise ValueError("\n  ".join([title, *faults]))


def _with_exact_layers(
    traced: QuantizedNetwork, bits: dict[str, int], title: str
) -> QuantizedNetwork:
    """Each stand-in's main part also gets the path of the layer that it stands in for."""
    layers, faults, names = [], [], dict[str, str]()
    for name, module, inputs in traced.layers:
        path = re.sub(rf"(^|\.)({SYNAPSES}|(act_quant\.)?act_quant)(_\d+)?$", "", name)
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d) and path != name:
            twin = quantized_twin(module, 8)
            twin.weight, twin.bias, twin.scaled_input = module.weight, None, False
            bias = None if module.bias is None else module.bias.double()
            module = WholeSynapses(twin, bias, bits[path])
        elif isinstance(module, nn.Hardtanh):
            module = Pointwise("hardtanh", [module.min_val, module.max_val])
        elif not RULES[type(module)].lower or isinstance(module, Norm | nn.GroupNorm | Embedding):
            faults.append(f"{name} ({type(module).__name__}): it computes in floating point")
        keeps_path = path and isinstance(module, WholeSynapses | Rounding)
        names[name] = unused(path if keeps_path else name, names.values())
        layers.append(Layer(names[name], module, tuple(names[x] for x in inputs)))
    _refuse(title, faults)
    return QuantizedNetwork(layers, signature=traced.signature.renamed(names, names))


def _coding_its_input(network: QuantizedNetwork, keyword: str, example: Tensor) -> QuantizedNetwork:
    """Put an input's quantiser first. It takes over the scaling that lay before it."""
    raw = network.signature.inputs[keyword]
    if raw is None:
        return network
    unquantised = ValueError(
        f"the input{keyword and ' '}{keyword} must go to one quantiser, with no more than a "
        "reshape or a scaling before it; begin the model with a QuantIdentity, or give its first "
        "layer an input_quant"
    )
    chain = [next(x for x in network.layers if x.name == raw)]
    while not isinstance(chain[-1].module, Rounding):
        readers = [x for x in network.layers if chain[-1].name in x.inputs]
        allowed = (*_MOVES, wiring.Scale, wiring.Offset, Rounding)
        if len(readers) != 1 or not isinstance(readers[0].module, allowed):
            raise unquantised
        chain += readers
    rounding = copy.deepcopy(chain[-1].module)
    rounding.shape = tuple(example.shape[1:])
    for _, module, _ in reversed(chain[1:-1]):
        if isinstance(module, wiring.Offset):
            rounding.levels = rounding.levels - module.offset[..., None]
        elif isinstance(module, wiring.Scale) and (module.factor > 0).all():
            rounding.levels = rounding.levels / module.factor[..., None]
        elif isinstance(module, wiring.Scale) or rounding.levels.numel() > rounding.window:
            raise unquantised
    first = [Layer(chain[-1].name, rounding, ())]
    for layer in chain:
        if isinstance(layer.module, _MOVES):
            first.append(layer._replace(inputs=(first[-1].name,)))
    coded, taken = first[0].name, {x.name for x in chain}
    rest = [x.rewired(coded, first[-1].name) for x in network.layers if x.name not in taken]
    signature = network.signature.renamed({raw: coded}, {coded: first[-1].name})
    return QuantizedNetwork([*first, *rest], signature=signature)
