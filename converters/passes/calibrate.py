"""Replace float layers by quantised ones, in order, each fitted to what those before it give."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from lapis_snn.common.batches import Inputs, count_samples, split_samples, take_samples
from lapis_snn.converters.passes.choose_ranges import Demands, choose_grid
from lapis_snn.converters.passes.fit_attention import Observed, convert_attention
from lapis_snn.converters.passes.importance import measure_importance, of_places
from lapis_snn.converters.passes.insert_quantizers import Neurons, Placement
from lapis_snn.converters.passes.padding import without_padding
from lapis_snn.converters.passes.round_weights import Examples, quantized_twin, round_into
from lapis_snn.converters.passes.sample import spread
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.functional.coding import Coding
from lapis_snn.nn import InputQuantizer, LaplexLinear, Quantizer
from lapis_snn.nn.network import Layer, QuantizedNetwork
from lapis_snn.nn.staircase import Staircase

# By exact type, since our quantised layers derive from them.
_FLOAT_SYNAPSES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_FITTED = (*_FLOAT_SYNAPSES, Neurons, SoftmaxAttention)
# A layer runs on pieces that give about this many values.
_VALUES_AT_ONCE = 2**21
_PIECES_FOR_IMPORTANCE = 3


@dataclass(frozen=True)
class Settings:
    """The arguments of `quantize` that calibration needs."""

    coding_of: Callable[[str, str | None], Coding]
    weight_bits: int
    attention: str
    attention_width: int
    normalize: str


def calibrate(
    placement: Placement, samples: Inputs, widest: int, settings: Settings
) -> QuantizedNetwork:
    """Turn `Neurons` into Quantizers, and float synapses and attention into quantised ones.

    Args:
        samples: One batch, which is held at one layer at a time.
        widest: The most values that a layer gives for one sample.
    """
    network, piece = placement.network, max(1, _VALUES_AT_ONCE // widest)
    few = take_samples(samples, spread(count_samples(samples), _PIECES_FOR_IMPORTANCE * piece))
    names = [name for name, module, _ in network.layers if type(module) in _FITTED]
    importance = measure_importance(network, split_samples(few, piece), names) if names else {}

    # What each layer gives in the float network, and in the quantised one.
    floats = network.signature.by_layer(samples)
    values = dict(floats)
    # Past attention the two differ by more than rounding, and a regression would learn that noise.
    # So they do past a staircase, where one code that tips moves many more.
    follows = not any(isinstance(module, SoftmaxAttention | Staircase) for module in network.steps)
    real = without_padding(network, floats)
    channels = sum(map(len, placement.numbers.values()))
    scales = torch.ones(channels, device=next(iter(values.values())).device)
    last_reader = {source: layer.name for layer in network.layers for source in layer.inputs}
    layers = []
    # A short calibration shows no bar, and nor does a log that is no terminal.
    progress = tqdm(network.layers, "calibrate", leave=False, delay=2, disable=None)
    for name, module, inputs in progress:
        exact, read = ([stream[x] for x in inputs or [name]] for stream in (floats, values))
        targets = _finite(name, _run(module, exact, piece)) if follows else None
        read_scales = [scales[numbers] for numbers in placement.reads.get(name, [])]
        if isinstance(module, Neurons):
            module = _quantizer(
                module, real(_run(module, read, piece)), importance[name], not inputs
            )
        elif type(module) in _FLOAT_SYNAPSES:
            places = of_places(importance[name], -1 if isinstance(module, nn.Linear) else 1)
            float_layer, module = module, quantized_twin(module, settings.weight_bits)
            round_into(
                module, float_layer, Examples(real(read[0]), targets, read_scales[0], places)
            )
        elif isinstance(module, SoftmaxAttention):
            seen = Observed([*map(real, exact)], [*map(real, read)], read_scales, importance[name])
            options = settings.coding_of(name, None), settings.normalize, settings.weight_bits
            module = convert_attention(
                module, seen, settings.attention, settings.attention_width, *options
            )
        elif isinstance(module, LaplexLinear):
            module.weight_bits = settings.weight_bits  # type: ignore[assignment]
        if isinstance(module, Quantizer):
            numbers = placement.numbers[name]
            scales[numbers.start : numbers.stop] = module.grid[0].flatten()
        del exact
        for source in {source for source in inputs if last_reader[source] == name}:
            del floats[source], values[source]
        values[name] = _finite(name, _run(module.eval(), read, piece))
        floats[name] = values[name] if targets is None else targets
        layers.append(Layer(name, module, inputs))
    return QuantizedNetwork(layers, signature=network.signature)


def _finite(name: str, values: Tensor) -> Tensor:
    # A sum is quicker to test than every value, and is not finite if one of them is not.
    if not values.sum().isfinite():
        raise ValueError(
            f"{name} gives NaN or infinity on the calibration data; "
            "look at its weights, and at the scale of the data"
        )
    return values


def _run(module: nn.Module, inputs: list[Tensor], piece: int) -> Tensor:
    """``module`` on a large batch, without temporaries of that size."""
    if isinstance(module, Neurons) and not module.clips:
        return inputs[0]
    pieces = (module(*parts) for parts in zip(*(x.split(piece) for x in inputs), strict=True))
    first = next(pieces)
    result = first.new_empty(len(inputs[0]), *first.shape[1:])
    for part, value in zip(result.split(piece), itertools.chain([first], pieces), strict=True):
        part.copy_(value)
    return result


def _quantizer(neurons: Neurons, values: Tensor, importance: Tensor, is_input: bool) -> Quantizer:
    axis, (window, signed) = neurons.axis, neurons.coding
    channels = None if axis is None else (values.shape[axis], *[1] * (values.dim() - 1 - axis))
    if is_input:
        quantizer: Quantizer = InputQuantizer(
            values.shape[1:], window, channels=channels, signed=signed
        )
    else:
        quantizer = Quantizer(window, channels=channels, signed=signed)
    demands = Demands(neurons.coding, neurons.limits, neurons.with_zero)
    quantizer.to(values.device).set_grid(*choose_grid(values, axis, importance, demands))
    return quantizer
