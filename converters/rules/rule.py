"""The table of rules, and the terms in which a rule says what its layer needs and gives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeVar

import torch
from torch import Tensor, nn

from lapis_snn.converters.lowering.membranes import Signal
from lapis_snn.converters.lowering.terms import compact
from lapis_snn.functional.coding import Coding
from lapis_snn.storage.layers import register_layer

Shape = tuple[int, ...]
Lowering = TypeVar("Lowering", bound=Callable[..., Signal])


@dataclass(frozen=True)
class Form:
    """What a layer will give once it is frozen.

    Attributes:
        kind: ``"pending"`` is what only neurons can compute, so that some must follow at once.
        channels: A batch of one sample that numbers each value's channel. Codes that have the
            same number have the same scale.
        sources: The layers of neurons whose spikes it holds.
        has_zero_point: Whether silence may stand for another value than 0 in some of those.
        coding: Of the spikes.
    """

    kind: Literal["membrane", "spikes", "counts", "pending"]
    channels: Tensor
    sources: frozenset[str] = frozenset()
    has_zero_point: bool = False
    coding: Coding | None = None

    @staticmethod
    def of(kind: Any, shape: Shape, axis: int | None) -> "Form":
        """With its channels along ``axis``, which counts the batch as 0."""
        sizes = [1] * (len(shape) + 1)
        if axis is not None:
            sizes[axis] = (1, *shape)[axis]
        return Form(kind, torch.arange(max(sizes)).view(sizes).expand(1, *shape))

    @property
    def coded(self) -> bool:
        return self.kind in ("spikes", "counts")

    @property
    def axis(self) -> int | None:
        """The axis of the channels: None if there is one channel, and the last if several vary."""
        varying = [axis for axis, size in enumerate(compact(self.channels).shape) if size > 1]
        return varying[-1] if varying else None

    def varies_only_along(self, axis: int) -> bool:
        channels = compact(self.channels)
        return channels.numel() == channels.shape[axis]


@dataclass(frozen=True)
class Spikes:
    """A layer's need of spikes on one input.

    Attributes:
        axis: The only one along which their scale may vary. With None it may vary along any,
            but they must not be pooled.
        with_zero: Whether some code must stand for 0, as padding does.
        own: Whether no other layer may read them, since they fire when this one asks.
    """

    axis: int | None
    with_zero: bool = False
    own: bool = False


# The need of a layer that would rather have a ReLU's result unrounded.
STREAM: Final = "stream"
# That of a layer which takes anything, but needs a code for 0 if it gets spikes.
WITH_ZERO: Final = "with zero"
Need = Spikes | Literal["stream", "with zero"] | None


def membrane(layer: nn.Module, shape: Shape, *inputs: Form) -> Form:
    """A membrane whose channels lie as its input's do."""
    alike = inputs[0].channels.dim() == len(shape) + 1
    return Form.of("membrane", shape, (inputs[0].axis if alike else None) or -1)


def joined(layer: nn.Module, shape: Shape, *inputs: Form) -> Form:
    """A membrane whose channels lie as those of its largest input do."""
    return membrane(layer, shape, max(inputs, key=lambda x: x.channels.numel()))


def pending(layer: nn.Module, shape: Shape, *inputs: Form) -> Form:
    return Form("pending", membrane(layer, shape, *inputs).channels)


def unchanged(layer: nn.Module, shape: Shape, x: Form) -> Form:
    return x


@dataclass(frozen=True)
class Rule:
    """How a type of layer converts.

    Attributes:
        lower: ``lower(builder, name, layer, *signals)`` makes its nodes. None for a float layer,
            which calibration replaces.
        needs: ``needs(layer)`` says what each input must be; those left out may be anything.
        gives: ``gives(layer, shape, *forms)`` is the form of its output.
    """

    lower: Callable[..., Signal] | None
    needs: Callable[[Any], Sequence[Need]]
    gives: Callable[..., Form]


RULES: dict[type[nn.Module], Rule] = {}


def lowers(
    layers: Mapping[type[nn.Module], str],
    *,
    needs: Callable[[Any], Sequence[Need]] = lambda layer: (),
    gives: Callable[..., Form] = membrane,
    floats: Sequence[type[nn.Module]] = (),
) -> Callable[[Lowering], Lowering]:
    """Register the `Rule` for layers of exactly these types.

    Args:
        layers: For each type, the arguments of its constructor that a file must hold. The layer
            keeps them as attributes of the same names.
        floats: The float layers that stand in their place until calibration.
    """

    def register(lower: Lowering) -> Lowering:
        for layer_type, arguments in layers.items():
            register_layer(layer_type, arguments.split())
            RULES[layer_type] = Rule(lower, needs, gives)
        RULES.update(dict.fromkeys(floats, Rule(None, needs, gives)))
        return lower

    return register


def own_layers() -> frozenset[type[nn.Module]]:
    """Tracing stops at these, and goes through torch's own layers."""
    return frozenset(layer for layer in RULES if not layer.__module__.startswith("torch."))


def along(x: Tensor, axis: int, shape: Shape) -> Tensor:
    """One value for each place on ``axis``, of a tensor that must not vary along any other."""
    if x.numel() != x.shape[axis]:
        raise ValueError("its input's scale varies from place to place; put a Quantizer before it")
    return x.flatten().expand(shape[axis])


def shape_after(layer: nn.Module, *inputs: Signal) -> Shape:
    # Three samples, so that a layer which mixes them is unlikely to pass for one that does not.
    result = layer(*(torch.zeros(3, *x.shape) for x in inputs))
    if result.shape[:1] != (3,):
        raise ValueError("it must leave the batch as the first axis")
    return tuple(result.shape[1:])


def on_cpu(layer: nn.Module, *inputs: Tensor) -> Tensor:
    """Run a layer that only moves values, wherever its indices are."""
    buffers = {name: x.cpu() for name, x in layer.named_buffers()}
    return torch.func.functional_call(layer, buffers, inputs)
