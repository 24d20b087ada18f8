"""What the CPU kernels know of a pair of anchor sets, and how it is kept between calls.

The smaller set, sorted, is the *grid*. The anchors of the other set are *points*, and each is tied
to its two neighbours on the grid.
"""

import weakref
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.laplex import FAR
from lapis_snn.ops.laplex.cpu_sort import Array, argsort, count_by_bucket, find_cells

KEPT_BYTES = 2**30
KEPT_PLANS = 1024
SEARCH_BLOCK = 256
# A larger grid leaves the cache, and then it pays to sort the points too, to walk it in order.
CACHED_GRID = 2**15


class Plan(NamedTuple):
    """A grid of m anchors and p points. The grid has m + 2 *nodes*, the outer two at infinity."""

    temperature: float
    grid: Array  # [m], as given
    points: Array  # [p], as given
    order: Array  # [m], which anchor sits at node c + 1
    nodes: Array  # [m + 2], ascending
    decays: Array  # [m + 1], the kernel between nodes c and c + 1
    visits: Array  # [p], the order in which the next two list the points
    cells: Array  # [p], the c with nodes[c] <= point < nodes[c + 1]
    weights: Array  # [p, 2], the kernel between the point and those two nodes


class _Kept(NamedTuple):
    plan: Plan
    size: int
    watchers: list[weakref.ref[Any]]


# Without a lock, which a fork could inherit while held. Each access is one atomic dict operation,
# and plans never change, so a race can only cost a second sort.
_kept: dict[tuple[int, ...], _Kept] = {}


def plan_for(grid: Tensor, points: Tensor, temperature: float) -> Plan:
    """The kept plan if the anchors still have the values it was made for, else a new one."""
    key = (grid.data_ptr(), len(grid), points.data_ptr(), len(points))
    grid_values, point_values = grid.numpy(force=True), points.numpy(force=True)
    kept = _kept.get(key)
    if (
        kept is not None
        and kept.plan.temperature == temperature
        and np.array_equal(kept.plan.grid, grid_values)
        and np.array_equal(kept.plan.points, point_values)
    ):
        return kept.plan
    del kept
    _kept.pop(key, None)
    plan = _make_plan(grid_values.copy(), point_values.copy(), temperature)
    _keep(key, plan, grid, points)
    return plan


def _keep(key: tuple[int, ...], plan: Plan, *owners: Tensor) -> None:
    """Hold ``plan`` until the memory of an owner is freed, or newer plans need the room."""
    size = max(sum(array.nbytes for array in plan[1:]), KEPT_BYTES // KEPT_PLANS)
    older = _kept.copy()
    excess = size + sum(kept.size for kept in older.values()) - KEPT_BYTES
    for old_key, kept in older.items():
        if excess <= 0:
            break
        _kept.pop(old_key, None)
        excess -= kept.size
    forget = _kept.pop
    watchers = [weakref.ref(t.untyped_storage(), lambda _: forget(key, None)) for t in owners]
    _kept[key] = _Kept(plan, size, watchers)


def _make_plan(grid: Array, points: Array, temperature: float) -> Plan:
    order = argsort(grid)
    nodes, decays = np.empty(len(grid) + 2), np.empty(len(grid) + 1)
    _lay_nodes(grid, order, temperature, nodes, decays)
    if len(grid) <= CACHED_GRID:
        visits, visited = np.arange(len(points), dtype=np.uint32), points
    else:
        visits = argsort(points)
        visited = points.take(visits)
    cells, weights = np.empty(len(points), np.uint32), np.empty((len(points), 2))
    blocks = -(-len(points) // SEARCH_BLOCK)
    below = np.empty(len(grid), np.uint32)
    search = nodes, below, count_by_bucket(nodes, below)
    parallel_for(_locate, blocks, visited, *search, temperature, cells, weights, grain=64)
    # Both hold exponents so far. numba's exp is not vectorised, and torch's would wake its threads.
    with np.errstate(under="ignore"):
        np.exp(decays, out=decays)
        np.exp(weights, out=weights)
    return Plan(temperature, grid, points, order, nodes, decays, visits, cells, weights)


@step
def distance(left: float, right: float, temperature: float) -> float:
    """How many temperatures ``right`` lies beyond ``left``."""
    return min((right - left) / temperature, FAR)


@kernel
def _lay_nodes(
    grid: Array, order: Array, temperature: float, nodes: Array, exponents: Array
) -> None:
    nodes[0], nodes[-1] = -np.inf, np.inf
    for c in range(len(order)):
        nodes[c + 1] = grid[order[c]]
    for c in range(len(exponents)):
        exponents[c] = -distance(nodes[c], nodes[c + 1], temperature)


@kernel
def _locate(
    start: int,
    stop: int,
    points: Array,
    nodes: Array,
    below: Array,
    most: int,
    temperature: float,
    cells: Array,
    exponents: Array,
) -> None:
    for block in range(start, stop):
        part = slice(block * SEARCH_BLOCK, (block + 1) * SEARCH_BLOCK)
        some_points, some_cells, some_exponents = points[part], cells[part], exponents[part]
        find_cells(some_points, nodes, below, most, some_cells)
        for i in range(len(some_points)):
            c = some_cells[i]
            some_exponents[i, 0] = -distance(nodes[c], some_points[i], temperature)
            some_exponents[i, 1] = -distance(some_points[i], nodes[c + 1], temperature)
