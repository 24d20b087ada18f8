"""Layers that slide over channels, also where a model runs them on each frame of a video.

Behind ``x.flatten(0, 1)``, layers see a sample as ``[frames, channels, ...]``. A convolution there
is one with an axis more, whose kernel spans one frame, between two swaps of frames and channels.
"""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn
from torch.fx import Node

from lapis_snn.converters.axes import per_axis
from lapis_snn.converters.frontend.translate import (
    BATCH_FIRST,
    Call,
    Traced,
    expect,
    holding,
    is_batch_first,
    layout_of,
    rank,
    sample_shape,
)
from lapis_snn.nn import wiring
from lapis_snn.nn.network import Layer, QuantizedNetwork, leading_to, unused
from lapis_snn.nn.pointwise import Pointwise

_BY_VALUE = (nn.ReLU, nn.Hardtanh, nn.Dropout, Pointwise, wiring.Add, wiring.Multiply)


class Sliding(NamedTuple):
    """An operation on ``[batch, channels]`` and ``axes`` more, whose batch may hold frames."""

    input: Node
    axes: int
    on_frames: bool

    @staticmethod
    def over(input: Node, axes: int) -> "Sliding":
        expect(rank(input) == axes + 2, "its input needs a channel axis; add one with unsqueeze(1)")
        expect(layout_of(input).axis == 0, BATCH_FIRST)
        on_frames = not is_batch_first(input)
        expect(axes + on_frames <= 3, "it has more than three axes, counting frames in the batch")
        return Sliding(input, axes, on_frames)

    def layer(self, family: str) -> Any:
        """torch's class of a ``family`` such as ``"Conv"``, with an axis for any frames."""
        return getattr(nn, f"{family}{self.axes + self.on_frames}d")

    def setting(self, value: Any, for_frames: int) -> tuple[int, ...]:
        """A size, stride or padding for each axis of that class."""
        return (for_frames,) * self.on_frames + per_axis(value, self.axes)

    def call(self, layer: nn.Module) -> Call:
        """Apply a layer of that class."""
        return self._swapped(Call(layer, [self._swapped(self.input)]))  # type: ignore[return-value]

    def call_by_channel(self, layer: nn.Module, node: Node) -> Call:
        """Apply a layer that treats all channels alike, and so may take frames for channels."""
        if not self.on_frames:
            return Call(layer, [self.input])
        frames, channels, *sides = sample_shape(self.input)
        x = reshaped(self._swapped(self.input), [channels * frames, *sides])
        result = reshaped(Call(layer, [x]), [channels, frames, *sample_shape(node)[2:]])
        return self._swapped(result)  # type: ignore[return-value]

    def _swapped(self, x: Traced) -> Traced:
        return Call(_Swap(self.axes + 3), [x], "frames") if self.on_frames else x


def reshaped(x: Traced, shape: Iterable[int]) -> Call:
    return Call(wiring.Reshape(tuple(shape)), [x], "frames")


class _Swap(wiring.Permute):
    """Exchange frames and channels, in a batch of ``rank`` axes."""

    def __init__(self, rank: int) -> None:
        super().__init__([0, 2, 1, *range(3, rank)])


def with_fewer_swaps(network: QuantizedNetwork) -> QuantizedNetwork:
    """Keep the channels first from one sliding layer to the next.

    Batch norms and residual sums can then fold into a convolution, as they do for an image.
    """
    if not any(isinstance(module, _Swap) for module in network.steps):
        return network
    kept: dict[str, Layer] = {}
    # For a layer, the one that has its values the other way round, and the swap between them.
    twins: dict[str, tuple[str, _Swap]] = {}
    renamed: dict[str, str] = {}

    def add_swap(name: str, swap: _Swap, source: str) -> None:
        kept[name], twins[name] = Layer(name, wiring.Permute(swap.axes), (source,)), (source, swap)

    for name, module, inputs in network.layers:
        inputs = tuple(renamed.get(x, x) for x in inputs)
        sources = [twins[x] for x in inputs if x in twins]
        if isinstance(module, _Swap) and sources:
            renamed[name] = sources[0][0]
        elif isinstance(module, _Swap):
            add_swap(name, module, inputs[0])
        elif 0 < len(sources) == len(inputs) and (twin := _twin(module, sources[0][1])):
            kept[name] = Layer(name, twin, tuple(source for source, _ in sources))
            renamed[name] = unused(f"{name}.frames", {*network.names, *kept})
            add_swap(renamed[name], sources[0][1], name)
        else:
            kept[name] = Layer(name, module, inputs)
    signature = network.signature.renamed({}, renamed)
    return QuantizedNetwork(leading_to(signature.outputs, kept.values()), signature=signature)


def _twin(layer: nn.Module, swap: _Swap) -> nn.Module | None:
    """The layer that does the same with frames and channels exchanged, if there is one."""
    if isinstance(layer, _BY_VALUE):
        return layer
    if isinstance(layer, wiring.Scale | wiring.Offset):
        [(name, values)] = layer.named_parameters()
        values = swap(values[(None,) * (len(swap.axes) - values.dim())])[0]
        return holding(type(layer)(values.shape), **{name: values})
    if isinstance(layer, wiring.Concat | wiring.Pad | wiring.Extend | wiring.Slice | wiring.Take):
        twin = copy.deepcopy(layer)
        twin.axis = swap.axes[layer.axis]
        return twin
    return None
