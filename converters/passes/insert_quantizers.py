"""Where a float network gets its neurons: for each ReLU, and wherever a rule needs spikes."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lapis_snn.converters.lowering.terms import FEWEST_BITS_FOR_A_SHIFT, compact
from lapis_snn.converters.rules import RULES
from lapis_snn.converters.rules.rule import STREAM, WITH_ZERO, Form, Need, Shape, Spikes
from lapis_snn.converters.rules.softmax import SoftmaxAttention
from lapis_snn.functional.coding import Coding
from lapis_snn.nn import InputQuantizer, Quantizer
from lapis_snn.nn.converted_attention import ConvertedAttention
from lapis_snn.nn.network import Layer, QuantizedNetwork, leading_to, unused
from lapis_snn.nn.norm import Norm
from lapis_snn.nn.pointwise import Pointwise
from lapis_snn.nn.staircase import Staircase
from lapis_snn.nn.synapses import RoundedSynapses
from lapis_snn.nn.text import Tokens

# Their neurons take a divisor for their threshold, and so have evenly spaced levels.
_DIVIDING = (Norm, nn.GroupNorm, SoftmaxAttention, ConvertedAttention)


class Neurons(nn.Module):
    """The place of a Quantizer. Until it is calibrated, it does what the float network did.

    Attributes:
        limits: Between which all of its values lie.
        clips: Whether it is a ReLU, and itself keeps its values within the limits.
        axis: Along which each channel gets a scale of its own; None for one scale.
        with_zero: Whether some code must stand for 0.
    """

    def __init__(
        self, limits: tuple[float, float] = (-math.inf, math.inf), clips: bool = False
    ) -> None:
        super().__init__()
        self.limits, self.clips, self.with_zero = limits, clips, clips
        self.axis: int | None = None
        self.coding = Coding(0)

    def forward(self, x: Tensor) -> Tensor:
        return x.clamp(*self.limits) if self.clips else x.view_as(x)


@dataclass
class Placement:
    """A float network with `Neurons`, in which the channels of all neurons are numbered.

    Attributes:
        numbers: For each layer of neurons, those of its channels.
        reads: For each layer, the number behind each channel of each input that must be spikes.
    """

    network: QuantizedNetwork
    numbers: dict[str, range]
    reads: dict[str, list[Tensor]]


def insert_quantizers(
    network: QuantizedNetwork,
    shapes: dict[str, Shape],
    coding_of: Callable[[str, str | None], Coding],
    weight_bits: int,
) -> Placement:
    """Put `Neurons` into a float network, such that `freeze` can lower every layer.

    Neurons get a scale for each channel, unless synapses read them along another axis.

    Args:
        coding_of: Gives the coding of neurons, from their name and the raw input that they code,
            if any. A ReLU's is never signed.
    """
    retreats: Counter[str] = Counter()
    while True:
        placer = _Placer(network, shapes, coding_of, weight_bits, retreats)
        placement = placer.place()
        if not placer.misread:
            return placement
        retreats.update(placer.misread)


class _Placer:
    def __init__(
        self,
        network: QuantizedNetwork,
        shapes: dict[str, Shape],
        coding_of: Callable[[str, str | None], Coding],
        weight_bits: int,
        retreats: Counter[str],
    ) -> None:
        self.network, self.shapes, self.coding_of = network, dict(shapes), coding_of
        self.weight_bits, self.retreats = weight_bits, retreats
        self.layers: dict[str, Layer] = {}
        self.forms: dict[str, Form] = {}
        self.numbers: dict[str, range] = {}
        self.reads: dict[str, list[Tensor]] = {}
        self.made: dict[tuple[str, object], str] = {}
        self.renamed: dict[str, str] = {}
        self.raw_inputs: dict[str, str] = {}
        self.misread: set[str] = set()
        self.readers: dict[str, list[Layer]] = {name: [] for name in network.names}
        for layer in network.layers:
            for source in layer.inputs:
                self.readers[source].append(layer)

    def place(self) -> Placement:
        for name, module, inputs in self.network.layers:
            inputs = tuple(self.renamed.get(source, source) for source in inputs)
            if isinstance(module, Tokens):
                self.renamed[name] = self._unused(name.lstrip(".") or "input")
                self.shapes[self.renamed[name]] = self.shapes[name]
                self._add_layer(self.renamed[name], module, ())
            elif not inputs:
                self._add_input(name)
            elif isinstance(module, InputQuantizer):
                if name not in self.layers:
                    raise ValueError(
                        f"{name} is an InputQuantizer, but not first; make it a Quantizer"
                    )
            elif isinstance(module, nn.ReLU | nn.Hardtanh):
                relu = Neurons((0, getattr(module, "max_val", math.inf)), clips=True)
                self._add_neurons(name, relu, inputs[0], [self.forms[inputs[0]].axis])
            elif isinstance(module, Quantizer):
                self._add_codes(name, module, inputs, self.shapes[name])
            else:
                self._add_layer(name, module, inputs)
        signature = self.network.signature.renamed(self.renamed, self.renamed)
        layers = leading_to(signature.outputs, self.layers.values())
        return Placement(QuantizedNetwork(layers, signature=signature), self.numbers, self.reads)

    def _add_input(self, raw: str) -> None:
        """Code the raw input, unless the model does so itself."""
        shape, readers = self.shapes[raw], self.readers[raw]
        if own := [(x.name, x.module) for x in readers if isinstance(x.module, InputQuantizer)]:
            if len(readers) > 1:
                raise ValueError(
                    "the model's input must go to its InputQuantizer, and nowhere else"
                )
            self.renamed[raw] = own[0][0]
            self._add_codes(*own[0], (), shape)
            return
        lone = len(self.network.signature.inputs) == 1
        name = self.renamed[raw] = self._unused("input" if lone else raw.lstrip("."))
        self.shapes[name], self.raw_inputs[name] = shape, raw
        self._add_neurons(name, Neurons(), None, [1, -1] if len(shape) > 1 else [1])

    def _add_layer(self, name: str, module: nn.Module, inputs: tuple[str, ...]) -> None:
        rule = RULES[type(module)]
        needs = [*rule.needs(module), *[None] * len(inputs)]
        inputs = tuple(map(self._supply, inputs, needs))
        if isinstance(module, RoundedSynapses) and not module.scaled_input:
            # A scale for each input channel would round its trained weights a second time.
            self.misread.update(k for k, x in self._neurons_behind(inputs[0]).items() if x.axis)
        self.reads[name] = [
            compact(self.forms[source].channels)
            .flatten()
            .expand(self.shapes[source][need.axis - (need.axis > 0)])
            for source, need in zip(inputs, needs, strict=False)
            if isinstance(need, Spikes) and need.axis is not None
        ]
        self.layers[name] = Layer(name, module, inputs)
        form = self.forms[name] = rule.gives(
            module, self.shapes[name], *map(self.forms.get, inputs)
        )
        if form.kind != "pending":
            return
        readers = [layer.module for layer in self.readers[name]]
        is_fired = len(readers) == 1 and _can_fire(readers[0], module)
        if not is_fired or name in self.network.signature.outputs:
            limits = module.limits() if isinstance(module, Pointwise) else (-math.inf, math.inf)
            self.renamed[name] = self._unused(f"{name}.codes")
            self._add_neurons(self.renamed[name], Neurons(limits), name, [form.axis])

    def _supply(self, source: str, need: Need) -> str:
        """The layer that gives ``source`` as it is needed, which may have to be made."""
        if need == STREAM:
            return self._unrounded(source)
        if isinstance(need, Spikes) and not self._serves(source, need):
            key = (source, object() if need.own else need.axis)
            if key not in self.made:
                self.made[key] = self._unused(f"{source}.codes")
                axis = self.forms[source].axis if need.axis is None else need.axis
                self._add_neurons(self.made[key], Neurons(), source, [axis])
            source = self.made[key]
        if need == WITH_ZERO or (isinstance(need, Spikes) and need.with_zero):
            for neurons in self._neurons_behind(source).values():
                neurons.with_zero = True
        return source

    def _serves(self, source: str, need: Spikes) -> bool:
        form = self.forms[source]
        unshared = form.sources == {source} and len(self.readers.get(source, ())) == 1
        if not form.coded or (need.own and not unshared):
            return False
        if need.axis is None:
            return form.kind == "spikes"
        if not form.varies_only_along(need.axis):
            self.misread.update(k for k, x in self._neurons_behind(source).items() if x.axis)
            return False
        # Training moves unlike layers' scales apart, and weights that follow are rounded again.
        return len(form.sources) == 1 or self.weight_bits >= FEWEST_BITS_FOR_A_SHIFT

    def _unrounded(self, source: str) -> str:
        """A ReLU's result as a membrane, so that a residual stream is rounded only when read."""
        _, module, inputs = self.layers[source]
        is_relu = isinstance(module, Neurons) and module.clips and module.limits[1] == math.inf
        if not is_relu or self.forms[inputs[0]].kind != "membrane":
            return source
        if (source, STREAM) not in self.made:
            name = self.made[source, STREAM] = self._unused(f"{source}.stream")
            self.layers[name] = Layer(name, nn.ReLU(), inputs)
            self.forms[name], self.shapes[name] = self.forms[inputs[0]], self.shapes[source]
        return self.made[source, STREAM]

    def _add_neurons(
        self, name: str, neurons: Neurons, source: str | None, axes: list[int | None]
    ) -> None:
        """Give them channels along the first of ``axes`` from which no reader has driven them."""
        shape = self.shapes[source or name]
        axis = [*axes, None][min(self.retreats[name], len(axes))]
        if axis is not None and shape and (1, *shape)[axis] > 1:
            neurons.axis = axis % (len(shape) + 1)
        window, signed = self.coding_of(name, None if source else self.raw_inputs[name])
        neurons.coding = Coding(window, signed and not neurons.clips)
        self._add_codes(name, neurons, (source,) if source else (), shape)

    def _add_codes(
        self, name: str, module: Neurons | Quantizer, inputs: tuple[str, ...], shape: Shape
    ) -> None:
        if isinstance(module, Neurons):
            channels, shifted = Form.of("spikes", shape, module.axis).channels, not module.clips
        else:
            scale, zero_point = module.grid
            channels = torch.arange(scale.numel()).view(scale.shape).expand(1, *shape)
            shifted = module.signed or bool(torch.as_tensor(zero_point).any())
        first = sum(map(len, self.numbers.values()))
        self.numbers[name] = range(first, first + int(compact(channels).max()) + 1)
        numbered = (compact(channels) + first).expand(1, *shape)
        self.forms[name] = Form("spikes", numbered, frozenset([name]), shifted, module.coding)
        self.layers[name], self.shapes[name] = Layer(name, module, inputs), shape

    def _neurons_behind(self, source: str) -> dict[str, Neurons]:
        modules = {name: self.layers[name].module for name in self.forms[source].sources}
        return {name: x for name, x in modules.items() if isinstance(x, Neurons)}

    def _unused(self, name: str) -> str:
        return unused(name, {*self.network.names, *self.layers})


def _can_fire(reader: nn.Module, pending: nn.Module) -> bool:
    """Whether the neurons of ``reader`` can do the work of ``pending`` too."""
    if isinstance(reader, Staircase):
        return reader.is_even or not isinstance(pending, _DIVIDING)
    return type(reader) in (nn.ReLU, nn.Hardtanh, Quantizer)
