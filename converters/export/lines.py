"""A layer of spikes as a chip sees it: a line a value or, if signed, ON and then OFF lines."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import sparse
from scipy.sparse import csr_matrix
from torch import Tensor

from lapis_snn import graph
from lapis_snn.common.batches import Inputs
from lapis_snn.converters.export import matrices
from lapis_snn.graph.runner import FrozenNetwork


def wiring_of(node: graph.Node) -> csr_matrix:
    """From the sizes on the node's lines to its codes, less the silent one."""
    own = matrices.identity(node.neurons)
    return sparse.hstack([own, -own], "csr") if node.signed else own


def by_line(wiring: csr_matrix, signed: bool, block: int | None = None) -> csr_matrix:
    """A wiring that gives each value's lines, and not their difference.

    Each ``block`` of values has its ON lines and then its OFF lines. By default there is one block.
    """
    if not signed:
        return wiring
    both = sparse.vstack([wiring.maximum(0), (-wiring).maximum(0)], "csr")
    order = np.arange(both.shape[0]).reshape(2, -1, block or wiring.shape[0]).swapaxes(0, 1)
    return both[order.ravel()]


def times_by_line(node: graph.Node, codes: Tensor) -> Tensor:
    """The step ``[B, lines * neurons]`` in which each line fires; the window if it is silent."""
    times = node.coding.times(codes.reshape(len(codes), -1).long())
    lines = [times, node.coding.times(times)] if node.signed else [times]
    return torch.cat(lines, 1).clamp(max=node.window)


def input_times(network: FrozenNetwork, x: Inputs) -> dict[str, Tensor]:
    """`times_by_line` of each input, by its name."""
    batches = network.checked_inputs(x).items()
    return {name: times_by_line(network[name], network[name].on_codes(x)) for name, x in batches}


def dead_zones(node: Any) -> Tensor:
    """For each value of a sample, in how many of the window's last steps it does not fire."""
    sizes = torch.zeros(node.shape, dtype=torch.int64)
    if node.dead_zone is not None:
        sizes[node.spared_tokens :] = node.dead_zone.cpu().long()
    return sizes


def levels_by_step(node: graph.Fire | graph.Ladder, rest: Tensor, never: int) -> Iterator[Any]:
    """For each step, how far a line's membrane must have moved from ``rest`` to fire by then.

    An OFF line's membrane moves the other way. A line that no step fires has the level ``never``.
    """

    def level(codes: Tensor) -> Tensor:
        if isinstance(node, graph.Fire):
            return codes * node.threshold - node.head_start - rest
        return node.upper.expand(*node.shape, -1).gather(-1, codes[..., None] - 1)[..., 0] - rest

    dead, silent = dead_zones(node), node.coding.silent
    for size in range(node.window, 0, -1):
        sizes = (dead + 1).clamp(size, node.window)
        lines = [level(silent + sizes), *([1 - level(silent + 1 - sizes)] if node.signed else [])]
        yield torch.stack(lines).where(dead < node.window, never).flatten().numpy()


def encoders_of(network: FrozenNetwork) -> list[dict[str, Any]]:
    """All that the host needs to send each input, in plain types."""
    return [
        node.settings() | {key: values.tolist() for key, values in node.named_buffers()}
        for node in network
        if not node.inputs
    ]
