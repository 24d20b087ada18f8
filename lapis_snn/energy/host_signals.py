"""What each tensor of a running network holds: constants, spikes, or a layer's sums of spikes.

Values alone cannot tell: a quarter may be one spike, and a whole number may be a pixel. So each
memory that holds spikes has a second one beside it, with their number in each place. A view of the
first is the same view of the second, and an operator that only moves values moves both.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from lapis_snn.energy.host_synapses import Drive
from lapis_snn.hosts.spike_levels import MOST_LEVELS

# Whole numbers from no known neuron, such as counts of events, are sums of spikes, unless they are
# as large as pixels, which one would rather multiply.
_MOST_SPIKES = 4

_MOVING = {
    *("cat", "stack", "repeat", "index", "index_select", "gather", "flip", "roll", "im2col"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *(f"{name}{axes}d" for name in ("upsample_nearest", "reflection_pad") for axes in (1, 2, 3)),
    *(f"replication_pad{axes}d" for axes in (1, 2, 3)),
}
_KEEPING = {"clone", "_to_copy", "neg"}
_ROUNDING = {"round", "floor", "ceil", "trunc"}


@dataclass(eq=False)
class Sums:
    """The output of synapses that read spikes.

    Attributes:
        is_folded: A later layer has been counted as reading those spikes itself.
        is_read: Something else needs the output, so it must be computed all the same.
    """

    drive: Drive
    is_folded: bool = False
    is_read: bool = False


class _Mark(NamedTuple):
    """For spikes, their number in each place. For ``sums``, each place's channel, from 1."""

    values: Tensor
    sums: Sums | None = None


class Signals:
    """Follows spikes from the neurons that gave them, one operator at a time."""

    def __init__(self, constants: Iterable[Tensor]) -> None:
        self._constants = WeakSet(x.untyped_storage() for x in constants)
        self._marks: WeakKeyDictionary[Any, _Mark] = WeakKeyDictionary()
        # What the latest rounding gave, unless that was inside a layer of neurons.
        self._rounded: Tensor | None = None

    def is_constant(self, x: Tensor) -> bool:
        """Whether it is a weight, or was computed from weights alone."""
        return x.untyped_storage() in self._constants

    def spikes(self, x: Tensor) -> Tensor | None:
        """The number of spikes in each place of ``x``; None if it holds real values."""
        if (mark := self._mark_of(x)) is not None and mark.sums is None:
            return mark.values
        sizes = x.float().abs()
        are_few = sizes.sum(dtype=torch.float32) <= _MOST_SPIKES * x.numel()
        return sizes if mark is None and are_few and torch.equal(sizes, sizes.floor()) else None

    def sums(self, x: Tensor, axis: int) -> Sums | None:
        """The layer whose output ``x`` is, if its channels lie along ``axis``."""
        if (mark := self._mark_of(x)) is None or mark.sums is None:
            return None
        found = mark.values.movedim(axis, -1)
        channels = torch.arange(1, len(mark.sums.drive.synapses.present) + 1, device=x.device)
        is_padding = found == 0
        fits = found.shape[-1] == len(channels) and bool(((found == channels) | is_padding).all())
        return mark.sums if fits else None

    def mark_spikes(self, x: Tensor, spikes: Tensor) -> None:
        self._set(x, _Mark(spikes))
        self._rounded = None

    def mark_sums(self, x: Tensor, axis: int, sums: Sums) -> None:
        channels = torch.arange(1, x.shape[axis] + 1, device=x.device)
        self._set(x, _Mark(channels.view(-1, *[1] * (x.dim() - 1 - axis % x.dim())), sums))

    def mark_read(self, values: Any) -> None:
        for x in _tensors(values):
            if (mark := self._marks.get(x.untyped_storage())) and mark.sums:
                mark.sums.is_read = True

    def follow(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """Mark the output of an operator that has no synapses."""
        inputs, outputs = _tensors((args, kwargs)), _tensors(output)
        if not inputs or not outputs:
            return
        first, is_written = outputs[0], func._schema.is_mutable
        if not is_written and any(first.untyped_storage() is x.untyped_storage() for x in inputs):
            return
        signals = [x for x in inputs if not self.is_constant(x) and x.numel() > 1]
        name = func.overloadpacket.__name__.removesuffix("_")
        if name.endswith("_like") or name.startswith("new_"):
            return
        if all(map(self.is_constant, inputs)):
            self._constants.update(x.untyped_storage() for x in outputs)
            return
        self._constants.discard(first.untyped_storage())
        if mark := self._through(name, func, args, kwargs, signals, first):
            self._set(first, mark)
            return
        self.mark_read(inputs)
        self._marks.pop(first.untyped_storage(), None)
        if name in _ROUNDING:
            self._rounded = first.clone()
        elif name.startswith("fake_quantize_per_tensor"):
            self._rounded = (first / args[1]).round()
        if signals and (spikes := self._stairs_climbed(first)) is not None:
            self._set(first, _Mark(spikes))

    def _stairs_climbed(self, x: Tensor) -> Tensor | None:
        """The whole numbers in ``x``, if it is the latest rounding, scaled and perhaps clamped.

        A staircase that is written out in a forward has no module whose levels could be found.
        """
        if (rounded := self._rounded) is None or rounded.shape != x.shape or not rounded.any():
            return None
        # A clamp only lowers this ratio.
        height = (x.double() / rounded).where(rounded != 0, 0).abs().max()
        counts = (x / height).abs()
        whole = counts.round()
        is_whole = torch.allclose(counts, whole, torch.finfo(counts.dtype).eps, 1e-3)
        fits = x.is_floating_point() and (whole <= rounded.abs().clamp(max=MOST_LEVELS)).all()
        return whole.float() if is_whole and fits else None

    def _through(
        self, name: str, func: Any, args: Any, kwargs: Any, signals: list[Tensor], output: Tensor
    ) -> _Mark | None:
        if name in ("index", "index_select", "gather"):
            signals = [x for x in signals if x is args[0]]
        marks = [self._mark_of(x) for x in signals]
        if not marks or (mark := marks[0]) is None:
            return None
        if len(marks) == 1:
            is_first = signals[0] is args[0]
            is_scaled = name == "mul" or (name == "div" and is_first and not kwargs)
            is_shifted = name in ("add", "sub", "copy", "fill") and mark.sums is not None
            if name in _KEEPING or "batch_norm" in name or is_scaled or is_shifted:
                return mark
            if name == "constant_pad_nd":
                return mark._replace(values=func(mark.values, args[1]))
        spikes = {
            id(x): mark.values
            for x, mark in zip(signals, marks, strict=True)
            if mark and not mark.sums
        }
        if len(spikes) < len(set(map(id, signals))):
            return None
        is_mixed = name in ("add", "sub", "mul") and len(signals) == 2
        if not is_mixed and name not in _MOVING and not (pooling := _pooling(name, func)):
            return None

        def spikes_in(x: Tensor) -> Tensor:
            """A constant, such as a class token, holds none. Indices stay."""
            return spikes.get(id(x), x.float() * 0 if x.is_floating_point() else x)

        args, kwargs = tree_map_only(Tensor, spikes_in, (args, kwargs))
        if is_mixed:
            return _Mark(args[0] * args[1] if name == "mul" else args[0] + args[1])
        return _Mark(func(*args, **kwargs) if name in _MOVING else pooling(output, *args, **kwargs))

    def _mark_of(self, x: Tensor) -> _Mark | None:
        mark = self._marks.get(x.untyped_storage())
        return mark and mark._replace(values=_as(x, mark.values))

    def _set(self, x: Tensor, mark: _Mark) -> None:
        memory = x.untyped_storage()
        known = self._marks.get(memory)
        if known is None or known.sums is not mark.sums:
            values = torch.zeros(memory.nbytes() // x.element_size(), device=x.device)
            known = self._marks[memory] = _Mark(values, mark.sums)
        if 0 not in x.stride() or x.is_contiguous():
            _as(x, known.values).copy_(mark.values.clone())


def _pooling(name: str, func: Any) -> Any:
    """``pool(output, *args)`` with spikes as the input gives those that the pool passes on."""
    if "max_pool" in name or name == "amax":
        return lambda output, *args, **kwargs: tree_leaves(func(*args, **kwargs))[0] * (output != 0)
    if name in ("sum", "mean"):
        return lambda output, x, dim=None, *_, **__: x.sum(dim).view(output.shape)
    if name in ("avg_pool2d", "avg_pool3d"):
        return lambda _, *args: func(*args[:5], divisor_override=1)
    return _adaptive_sums if "adaptive_avg_pool" in name else None


def _adaptive_sums(_: Tensor, x: Tensor, size: list[int]) -> Tensor:
    for axis, pools in enumerate(size, x.dim() - len(size)):
        length = x.shape[axis]
        edges = [(n * length // pools, -(-(n + 1) * length // pools)) for n in range(pools)]
        x = torch.stack([x.narrow(axis, a, b - a).sum(axis) for a, b in edges], axis)
    return x


def _as(x: Tensor, memory: Tensor) -> Tensor:
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout is torch.strided]
