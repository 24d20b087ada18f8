"""Nodes as sparse matrices over flattened samples."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn.graph import Conv, MaxPool, Node
from lapis_snn.graph.sliding import pad, windows
from lapis_snn.loihi.convolution import Convolution, Geometry
from lapis_snn.loihi.one_spike import origins

Shape = Sequence[int]


def flat(values: Tensor, node: Node) -> np.ndarray:
    return values.cpu().expand(node.shape).flatten().long().numpy()


def identity(size: int) -> csr_matrix:
    return diagonal(np.ones(size, np.int64))


def diagonal(values: np.ndarray) -> csr_matrix:
    places = np.arange(len(values))
    return csr_matrix((values, (places, places)))


def is_identity(matrix: csr_matrix) -> bool:
    rows, columns = matrix.shape
    return rows == columns == matrix.nnz and bool((matrix.diagonal() == 1).all())


def along_axis(matrix: Tensor, axis: int, shape: Shape) -> csr_matrix:
    """Apply ``[outputs, inputs]`` along one axis of a sample."""
    before, after = identity(math.prod(shape[:axis])), identity(math.prod(shape[axis + 1 :]))
    inner = sparse.kron(csr_matrix(matrix.long().cpu().numpy()), after, "csr")
    return csr_matrix(sparse.kron(before, inner, "csr"), dtype=np.int64)


def moves(node: Node, shapes: list[Shape]) -> list[csr_matrix]:
    """Where a node that only moves values puts each of its inputs."""
    size = sum(map(math.prod, shapes))
    whole = identity(size + 1)[origins(node, shapes).flatten().numpy()]
    ends = np.cumsum([1, *map(math.prod, shapes)])
    return [whole[:, first:last] for first, last in itertools.pairwise(ends)]


def convolution_of(node: Conv | MaxPool, weight: Tensor, shape: Shape) -> Convolution:
    """By ``weight``, with the node's geometry. One over a single axis has a single column."""
    ones = [1] * (3 - len(shape))
    padding = [*node.padding, *[[0, 0]] * len(ones)]
    groups = shape[0] // weight.shape[1]
    geometry = Geometry(
        [*node.stride, *ones], list(map(min, padding)), [*node.dilation, *ones], groups
    )
    shared = Convolution(weight.cpu().reshape(*weight.shape, *ones), geometry, (*shape, *ones))
    return shared.padded_further([after - before for before, after in padding])


def pool_of(node: MaxPool, shape: Shape) -> Convolution:
    """The sums under a max pool's windows."""
    return convolution_of(node, torch.ones(shape[0], 1, *node.size, dtype=torch.int8), shape)


def unrolled(convolution: Convolution) -> csr_matrix:
    """With a weight for each synapse, and without the taps on the padding."""
    shape, weight = convolution.input_shape, convolution.weight
    stride, padding, dilation, groups = convolution.geometry
    numbers = torch.arange(math.prod(shape)).view(1, *shape)
    padded = pad(numbers, [[side, side] for side in padding], torch.tensor(-1))
    fields = windows(padded, weight.shape[2:], list(stride), list(dilation))[0]
    places = math.prod(convolution.shape[1:])
    # [group, output channel, place, input channel, tap]
    columns = fields.reshape(groups, 1, weight.shape[1], places, -1).transpose(2, 3)
    values = weight.reshape(groups, -1, 1, weight.shape[1], columns.shape[-1])
    columns, values = (x.flatten(0, 2) for x in torch.broadcast_tensors(columns.int(), values))
    kept = (columns >= 0) & (values != 0)
    ends = np.concatenate([[0], kept.sum((1, 2)).cumsum(0).numpy()])
    arrays = (values[kept].long().numpy(), columns[kept].numpy(), ends)
    return csr_matrix(arrays, (len(kept), math.prod(shape)))


def as_convolution(matrix: csr_matrix, before: Shape, after: Shape) -> Convolution | None:
    """The matrix between two ``[C, H, W]``, if it treats all tiles of its input alike.

    That holds for a choice of channels, and for a pool whose windows just cover the input.
    """
    if len(before) != 3 or len(after) != 3 or before[1] % after[1] or before[2] % after[2]:
        return None
    tile = before[1] // after[1], before[2] // after[2]
    first_tile = np.arange(math.prod(before)).reshape(before)[:, : tile[0], : tile[1]]
    rows = matrix[:: after[1] * after[2]][:, first_tile.ravel()]
    weight = torch.from_numpy(rows.toarray()).view(after[0], *first_tile.shape)
    if rows.count_nonzero() * after[1] * after[2] != matrix.count_nonzero():
        return None
    outputs, channels, down, across = (x.numpy()[:, None] for x in weight.nonzero(as_tuple=True))
    row, column = np.indices(after[1:]).reshape(2, 1, -1)
    sources = (channels, row * tile[0] + down, column * tile[1] + across)
    places = (
        np.ravel_multi_index((outputs, row, column), after),
        np.ravel_multi_index(sources, before),
    )
    values = weight[weight != 0].numpy().repeat(row.size)
    tiled = csr_matrix((values, tuple(x.ravel() for x in places)), matrix.shape)
    return None if (tiled != matrix).nnz else Convolution(weight, Geometry(tile), tuple(before))


def heaviest_rows(matrix: csr_matrix) -> np.ndarray:
    """The largest size of each output, for inputs from 0 to 1."""
    ones = np.ones(matrix.shape[1])
    return (abs(matrix) @ ones + np.abs(matrix @ ones)) / 2
