"""Membranes that are held back until something reads them, so that few of them reach memory.

A `Source` is a kernel that fills a block of sums, as synapses do. A *finisher* is a kernel that
reads such a block while it is in the cache, as neurons do. Any source goes with any finisher, and
each is compiled once. No arithmetic of synapses or thresholds is here: both runners use this.

Everything here is a plan, which holds no batch. It ends in a `Read`, a function that takes the
batch's data and does the work. A plan that is kept spares a small network most of its Python.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from lapis_snn.ops.jit import lean_kernel, parallel_for
from lapis_snn.ops.lanes import if_at_least, length, put, put_sized, store, take, take_sized, zeros
from lapis_snn.ops.memory import empty, scratch
from lapis_snn.ops.rows import in_order

#: Columns that a finisher takes at once, and their bytes in int64.
STRIP, STRIP_BYTES = 16, 128
#: A source may write this many columns beyond its block.
SPARE_COLUMNS = 64

_SUMS_AT_ONCE, _WORK_A_THREAD = 2**16, 2**18
_STORED = {torch.uint8: np.uint8, torch.int32: np.int32, torch.int64: np.int64}


Read = Callable[[Any], Any]


class Later(NamedTuple):
    """A tensor that ``read`` will give. Its ``strides`` only suggest a layout."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    read: Read

    @staticmethod
    def of(x: Tensor, read: Read | None = None) -> "Later":
        """``x`` itself, or with ``read`` a tensor like it."""
        return Later(tuple(x.shape), x.stride(), x.dtype, read or (lambda _: x))

    def then(self, change: Callable[[Tensor], Tensor], shape: Sequence[int]) -> "Later":
        """After a change that gives this shape, and keeps the order of the axes in memory."""
        strides = (0,) * len(shape) + self.strides
        return Later(
            tuple(shape), strides[-len(shape) :], self.dtype, lambda data: change(self.read(data))
        )

    def expand(self, shape: Sequence[int]) -> "Later":
        return self if self.shape == shape else self.then(lambda x: x.expand(*shape), shape)

    def to(self, dtype: torch.dtype) -> "Later":
        return (
            self
            if self.dtype == dtype
            else self.then(lambda x: x.to(dtype), self.shape)._replace(dtype=dtype)
        )


class Source(NamedTuple):
    """``kernel(top, bottom, left, right, *read(data), sums)`` fills a block from ``sums[0, 0]`` on.

    Attributes:
        most_rows: In a block.
        tile: A block's columns are a multiple of this.
        taps: About how many operations make one sum.
    """

    kernel: Any
    read: Read
    dtype: Any
    most_rows: int
    tile: int
    taps: int


class Stored(NamedTuple):
    """A matrix in uint8, int32 or int64 that ``read`` will give."""

    read: Read
    dtype: Any


class Layout(NamedTuple):
    """How a tensor is seen as a matrix.

    Attributes:
        rows, columns: The axes that make them, in the order of memory. Axes of length 1 are in
            neither.
    """

    shape: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @staticmethod
    def of(x: Later, *constants: Sequence[int]) -> "Layout":
        """One near to that of ``x``, whose columns tell apart constants of these shapes."""
        long = (axis for axis, size in enumerate(x.shape) if size != 1)
        order, varying = sorted(long, key=lambda at: -x.strides[at]), _varying(x.shape, constants)
        columns = tuple(axis for axis in order if axis in varying) or tuple(order[-1:])
        return Layout(x.shape, tuple(axis for axis in order if axis not in columns), columns)

    @staticmethod
    def of_pair(first: Later, second: Later, *constants: Sequence[int]) -> "Layout":
        """The same for what two tensors give together."""
        shape = np.broadcast_shapes(first.shape, second.shape, *constants)
        larger = max(first, second, key=lambda x: math.prod(x.shape))
        return Layout.of(larger.expand(shape), *constants)

    @staticmethod
    def along(axis: int, shape: Sequence[int]) -> "Layout":
        """The columns are one axis, and the rows the others in order."""
        rows = tuple(at for at, size in enumerate(shape) if at != axis and size != 1)
        return Layout(tuple(shape), rows, (axis,) * (shape[axis] != 1))

    @property
    def size(self) -> tuple[int, int]:
        """The number of rows, and of columns."""
        return math.prod(self.lengths(self.rows)), math.prod(self.lengths(self.columns))

    @property
    def order(self) -> tuple[int, ...]:
        """All axes, in the order of memory."""
        long = self.rows + self.columns
        return (*(axis for axis in range(len(self.shape)) if axis not in long), *long)

    def lengths(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in axes)

    def holding(self, sums: Source | Stored) -> "Charge":
        bias = np.zeros(self.size[1], np.int64)
        return Charge(self, sums, bias + 1, bias)

    def by_column(self, constant: Tensor | int, extra_axes: int = 0) -> ndarray:
        """A constant that broadcasts to the tensor but for some last axes, as one row a column.

        It is a view if the constant lies so already.
        """
        x = constant.numpy() if isinstance(constant, Tensor) else np.array(constant, np.int64)
        axes, extra = len(self.shape), x.shape[x.ndim - extra_axes :]
        x = x.reshape((1,) * (axes + extra_axes - x.ndim) + x.shape)
        x = x.transpose(*self.order, *range(axes, x.ndim))
        spread = (1,) * (axes - len(self.columns)) + self.lengths(self.columns) + extra
        x = x if x.shape == spread else np.broadcast_to(x, spread).copy()
        return np.ascontiguousarray(x).reshape(self.size[1], *extra)

    def matrix(self, x: Later) -> Stored:
        """A tensor of this shape, as the matrix."""
        order, size, x = self.order, self.size, x if x.dtype in _STORED else x.to(torch.int64)
        return Stored(lambda data: in_order(x.read(data), order).reshape(size), _STORED[x.dtype])

    def spread(self, x: Later) -> tuple[Read, ndarray]:
        """Bytes that broadcast to this shape: their own matrix, and which row each row reads."""
        sizes = (1,) * (len(self.shape) - len(x.shape)) + x.shape
        sizes = tuple(self.shape[at] if at in self.columns else n for at, n in enumerate(sizes))
        own = self._replace(shape=sizes)
        readers = np.empty(self.lengths(self.rows), np.intp)
        readers[...] = np.arange(own.size[0]).reshape(own.lengths(self.rows))
        return own.matrix(x.to(torch.uint8).expand(sizes)).read, readers.ravel()

    def tensor(self, matrix: Stored) -> Later:
        """The inverse of `matrix`."""
        lengths, places = self.lengths(self.order), tuple(np.argsort(self.order).tolist())
        strides = tuple(math.prod(lengths[place + 1 :]) for place in places)

        def read(data: Any) -> Tensor:
            return torch.from_numpy(matrix.read(data).reshape(lengths).transpose(places))

        return Later(self.shape, strides, getattr(torch, np.dtype(matrix.dtype).name), read)


@dataclass(frozen=True, eq=False)
class Charge:
    """The membranes ``sums * gain + bias``, with a gain and a bias in int64 for each column.

    Attributes:
        rectified: Whether a negative sum counts as 0.
    """

    layout: Layout
    sums: Source | Stored
    gain: ndarray
    bias: ndarray
    rectified: bool = False

    @staticmethod
    def of(x: "Later | Charge", *constants: Sequence[int]) -> "Charge":
        """``x`` with columns that tell apart all values of constants of these shapes."""
        if isinstance(x, Charge):
            if _varying(x.shape, constants).issubset(x.layout.columns):
                return x
            x = x.tensor()
        layout = Layout.of(x, *constants)
        return layout.holding(layout.matrix(x))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def is_plain(self) -> bool:
        """Whether sums in memory are the membranes."""
        is_changed = self.rectified or self.bias.any() or (self.gain != 1).any()
        return isinstance(self.sums, Stored) and not is_changed

    def scaled(self, gain: Tensor | int, bias: Tensor | int) -> "Charge":
        """``self * gain + bias``."""
        x = Charge.of(self, np.shape(gain), np.shape(bias))
        factor = x.layout.by_column(gain)
        return replace(x, gain=x.gain * factor, bias=x.bias * factor + x.layout.by_column(bias))

    def permuted(self, axes: Sequence[int]) -> "Charge":
        rows, columns = (tuple(map(list(axes).index, x)) for x in self.layout[1:])
        return replace(self, layout=Layout(self.layout.lengths(axes), rows, columns))

    def stored(self) -> "Charge":
        """The same with its sums in memory."""
        if isinstance(self.sums, Stored):
            return self
        return replace(self, sums=self.layout.holding(self.sums).settled(self.sums.dtype).sums)

    def unrectified(self) -> "Charge":
        return self.settled() if self.rectified else self

    def settled(
        self, dtype: Any = np.int64, plus: "Charge | None" = None, shifts: Tensor | None = None
    ) -> "Charge":
        """The membranes in memory, where they must fit ``dtype``.

        Others that are stored alike are added first, and the sum is shifted right, rounding.
        """
        if plus is None and shifts is None and self.is_plain and self.sums.dtype == dtype:
            return self
        other, size, finish = plus or _NOTHING, self.layout.size, self.finisher(_add)
        bias, bits = self.bias + plus.bias if plus else self.bias, np.zeros(0, np.int64)
        if shifts is not None:
            bits = self.layout.by_column(shifts)
            bias = bias + (1 << bits >> 1)
        constants = self.gain, self.rectified, other.gain, other.rectified, bias, bits

        def read(data: Any) -> ndarray:
            out = empty(size, dtype)
            finish(data, *constants, *as_bytes(other.sums.read(data)), *as_bytes(out))
            return out

        return self.layout.holding(Stored(read, dtype))

    def tensor(self, dtype: Any = np.int64) -> Later:
        return self.layout.tensor(Stored(self.settled(dtype).sums.read, dtype))

    def fired(self, kernel: Any, constants: Read) -> Later:
        """Bytes from a finisher that takes the ``constants(data)``, and then the bytes' matrix."""
        size, finish = self.layout.size, self.finisher(kernel)

        def read(data: Any) -> ndarray:
            out = np.empty(size, np.uint8)
            finish(data, *constants(data), out)
            return out

        return self.layout.tensor(Stored(read, np.uint8))

    def finisher(self, kernel: Any) -> Callable[..., None]:
        """A function of the data and more ``arguments``, which for every block calls the kernel.

        That is ``kernel(*as_bytes(block), top, left, right, *arguments)``.
        """
        (rows, columns), sums = self.layout.size, self.sums
        if not rows * columns:
            return lambda *_: None
        if isinstance(sums, Source):
            return _after_source(sums, rows, columns, kernel)
        at_once, grain = max(1024, _SUMS_AT_ONCE // columns), math.ceil(_WORK_A_THREAD / columns)

        def work(start: int, stop: int, matrix: ndarray, size: int, arguments: Any) -> None:
            for top in range(start, stop, at_once):
                kernel(matrix[top : min(top + at_once, stop)], size, top, 0, columns, *arguments)

        return lambda data, *arguments: parallel_for(
            work, rows, *as_bytes(sums.read(data)), arguments, grain=grain
        )


_NO_SUMS = np.zeros((0, 1), np.uint8)
_NOTHING = Layout.along(1, (0, 1)).holding(Stored(lambda _: _NO_SUMS, np.uint8))


def as_bytes(matrix: ndarray) -> tuple[ndarray, int]:
    """A matrix as `take_sized` reads it, so that one compiled kernel serves every type."""
    return matrix.view(np.uint8), matrix.itemsize


def total(terms: Sequence[Charge], dtype: Any) -> Charge:
    """The sum of charges of one shape. It must fit ``dtype``."""
    # The first one's sums need never be stored.
    first, *others = sorted(terms, key=lambda x: isinstance(x.sums, Stored))
    for other in others:
        if other.layout != first.layout:
            other = first.layout.holding(first.layout.matrix(other.tensor(dtype)))
        first = first.settled(dtype, other.stored())
    return first


def pooled(x: Charge, axis: int, members: Tensor) -> Charge | None:
    """Sums along an axis of the rows, by ``members[outputs, inputs]``; None if it cannot."""
    weights, (shape, rows, columns) = np.array(members.numpy(), np.int64, order="C"), x.layout
    sizes = weights.sum(1)
    if axis not in rows or weights.shape[1] != shape[axis]:
        return None
    if x.bias.any() and (sizes != sizes[0]).any():
        return None
    x, outer = x.unrectified().stored(), math.prod(x.layout.lengths(rows[: rows.index(axis)]))
    inputs, shape = shape[axis], (*shape[:axis], len(weights), *shape[axis + 1 :])
    layout = Layout(shape, tuple(at for at in rows if shape[at] != 1), columns)
    size, grain = layout.size, math.ceil(_WORK_A_THREAD * outer * len(weights) / math.prod(x.shape))

    def read(data: Any) -> ndarray:
        lines = x.sums.read(data).reshape(outer * inputs, -1)
        sums = np.zeros((outer * len(weights), lines.shape[1]), np.int64)
        parallel_for(_pool, len(sums), *as_bytes(lines), weights, sums, grain=grain)
        return sums.reshape(size)

    return Charge(layout, Stored(read, np.int64), x.gain, x.bias * sizes[0])


def taken(x: Charge, indices: Tensor) -> Charge:
    """Some of the columns, which are one axis, or copies of them."""
    x, places, (axis,) = x.stored(), np.array(indices.numpy(), np.intp), x.layout.columns
    layout = x.layout._replace(shape=(*x.shape[:axis], len(places), *x.shape[axis + 1 :]))
    gain, bias = x.gain[places], x.bias[places]
    places %= len(x.gain)
    # How many of the next columns are neighbours.
    ends = np.append(np.flatnonzero(np.diff(places) != 1) + 1, len(places))
    runs = ends.repeat(np.diff(ends, prepend=0)) - np.arange(len(places))
    dtype = np.result_type(np.int32, x.sums.dtype)
    source = Source(
        _take,
        lambda data: (*as_bytes(x.sums.read(data)), places, runs),
        dtype,
        max(1, _SUMS_AT_ONCE // len(places)),
        len(places),
        1,
    )
    return Charge(layout, source, gain, bias, x.rectified)


def _varying(shape: Sequence[int], constants: Sequence[Sequence[int]]) -> set[int]:
    """The axes along which constants of these shapes may vary."""
    return {len(shape) - len(x) + at for x in constants for at, size in enumerate(x) if size != 1}


def _after_source(source: Source, rows: int, columns: int, kernel: Any) -> Callable[..., None]:
    height, width = _block_for(source, rows, columns)
    blocks = [
        (top, min(top + height, rows), left, min(left + width, columns))
        for top in range(0, rows, height)
        for left in range(0, columns, width)
    ]
    # An odd number of cache lines, so that a column spreads over the cache.
    pitch = (math.ceil((width + SPARE_COLUMNS) / STRIP) | 1) * STRIP

    def work(start: int, stop: int, inputs: Any, arguments: Any) -> None:
        sums = scratch((height, pitch), source.dtype)
        block, size = as_bytes(sums)
        for top, bottom, left, right in blocks[start:stop]:
            source.kernel(top, bottom, left, right, *inputs, sums)
            kernel(block[: bottom - top], size, top, left, right, *arguments)

    return lambda data, *arguments: parallel_for(work, len(blocks), source.read(data), arguments)


def _block_for(source: Source, rows: int, columns: int) -> tuple[int, int]:
    """The height and width of blocks that stay in the cache, and that threads can share evenly."""
    is_small = rows * columns * (1 + source.taps / 32) < 2 * _WORK_A_THREAD
    threads = 1 if is_small else torch.get_num_threads()
    blocks, tiles = math.ceil(rows / source.most_rows), math.ceil(columns / source.tile)
    most_tiles = max(1, _SUMS_AT_ONCE // (math.ceil(rows / blocks) * source.tile))
    strips = math.ceil(tiles / most_tiles)
    if blocks * strips < 8 * threads and blocks % threads:
        if columns % (threads * source.tile) and tiles < 8 * threads:
            blocks += -blocks % threads
        else:
            strips += -strips % threads
            while tiles % strips and strips < 8 * threads:
                strips += threads
    return math.ceil(rows / blocks), min(columns, math.ceil(tiles / strips) * source.tile)


@lean_kernel
def _add(
    sums: ndarray,
    size: int,
    top: int,
    left: int,
    right: int,
    gain: ndarray,
    rectified: bool,
    other_gain: ndarray,
    other_rectified: bool,
    bias: ndarray,
    shifts: ndarray,
    others: ndarray,
    other_size: int,
    out: ndarray,
    out_size: int,
) -> None:
    zero = zeros(gain, STRIP_BYTES)
    for row in range(len(sums)):
        first, into = sums[row], out[top + row, : right * out_size]
        for at in range(left, right, STRIP):
            x = take_sized(first, size, at - left, zero)
            x = if_at_least(x, zero, x, zero) if rectified else x
            membrane = x * take(gain, at, zero) + take(bias, at, zero)
            if len(others):
                y = take_sized(others[top + row], other_size, at, zero)
                y = if_at_least(y, zero, y, zero) if other_rectified else y
                membrane += y * take(other_gain, at, zero)
            if len(shifts):
                membrane >>= take(shifts, at, zero)
            put_sized(into, out_size, at, membrane)


@lean_kernel
def _pool(
    start: int, stop: int, lines: ndarray, size: int, members: ndarray, sums: ndarray
) -> None:
    zero = zeros(sums, STRIP_BYTES)
    outputs, inputs = members.shape
    for row in range(start, stop):
        into = sums[row]
        for member in range(inputs):
            weight = members[row % outputs, member]
            if weight != 0:
                line = lines[row // outputs * inputs + member]
                for at in range(0, len(into), STRIP):
                    put(into, at, take(into, at, zero) + take_sized(line, size, at, zero) * weight)


@lean_kernel
def _take(
    top: int,
    bottom: int,
    left: int,
    right: int,
    matrix: ndarray,
    size: int,
    places: ndarray,
    runs: ndarray,
    sums: ndarray,
) -> None:
    like = zeros(sums, STRIP_BYTES)
    for row in range(top, bottom):
        line, into, at = matrix[row], sums[row - top], left
        while at < right:
            first, end = places[at] - at, min(at + runs[at], right)
            for column in range(at, end, length(like)):
                store(into, column - left, take_sized(line, size, first + column, like))
            at = end
