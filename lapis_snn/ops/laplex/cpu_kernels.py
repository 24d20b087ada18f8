"""The LAPLEX scans in numba. Every sum is carried in float64.

A vector on the grid or on the points is first *swept*: ``sums[c]`` then holds what reaches node c
from its left and from its right. Products and gradients are read from those sums.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np

from lapis_snn.ops.jit import kernel, parallel_for, step
from lapis_snn.ops.laplex.cpu_sort import Array
from lapis_snn.ops.laplex.plan import Plan, distance

LEFT, RIGHT = 0, 1
GRID, POINTS = 0, 1
WORTH_A_THREAD = 2**15


def to_points(plan: Plan, on_grid: Array) -> Array:
    """Multiply rows that live on the grid, ``[rows, m]``, into ``[rows, p]``."""
    out = np.empty((len(on_grid), len(plan.points)), on_grid.dtype)
    if len(on_grid) == 1:
        # Only the carry is serial, and most of the time goes to the scattered reads around it.
        sums = _scratch(plan)
        parallel_for(_load_grid, len(plan.grid), plan, on_grid[0], sums, grain=WORTH_A_THREAD)
        _carry(plan.decays, sums)
        parallel_for(_read_points, out.size, plan, sums, out[0], grain=WORTH_A_THREAD)
    else:
        _share_rows(_to_points, plan, on_grid, out)
    return out


def to_grid(plan: Plan, on_points: Array) -> Array:
    """Multiply rows that live on the points, ``[rows, p]``, into ``[rows, m]``."""
    out = np.empty((len(on_points), len(plan.grid)), on_points.dtype)
    _share_rows(_to_grid, plan, on_points, out)
    return out


def gradients(
    plan: Plan, on_grid: Array, on_points: Array, x_is_on_grid: bool
) -> tuple[Array, Array, Array, Array]:
    """Differentiate ``sum(on_points * to_points(on_grid))`` by x, grid, points and temperature.

    One of the two sets of rows is x, and the other is the gradient of the product.
    """
    by_x = np.empty_like(on_grid if x_is_on_grid else on_points)
    shares: dict[int, tuple[Array, Array, Array]] = {}

    def share(start: int, stop: int) -> None:
        by_grid, by_points = np.zeros(len(plan.grid)), np.zeros(len(plan.points))
        rows = (on_grid[start:stop], on_points[start:stop], by_x[start:stop], x_is_on_grid)
        scratch = (_scratch(plan), _scratch(plan), _scratch(plan))
        by_temperature = _gradients(plan, *rows, *scratch, by_grid, by_points)
        shares[start] = by_grid, by_points, np.array(by_temperature)

    parallel_for(share, len(by_x), grain=_rows_worth_a_thread(plan))
    # In the order of the rows, not of the threads' arrival, so that results repeat to the bit.
    parts = zip(*(shares[start] for start in sorted(shares)), strict=True)
    by_grid, by_points, by_temperature = (reduce(np.add, part) / plan.temperature for part in parts)
    return by_x, by_grid, by_points, by_temperature


def _scratch(plan: Plan) -> Array:
    # From numpy, which asks for huge pages where numba does not: it is read in random order.
    return np.empty((len(plan.nodes), 2))


def _rows_worth_a_thread(plan: Plan) -> int:
    return 1 + WORTH_A_THREAD // (len(plan.grid) + len(plan.points))


def _share_rows(multiply: Callable[..., None], plan: Plan, rows: Array, out: Array) -> None:
    def share(start: int, stop: int) -> None:
        multiply(plan, rows[start:stop], _scratch(plan), out[start:stop])

    parallel_for(share, len(rows), grain=_rows_worth_a_thread(plan))


@kernel
def _to_points(plan: Plan, on_grid: Array, sums: Array, out: Array) -> None:
    for row in range(len(out)):
        _sweep_grid(plan, on_grid[row], sums)
        _read_points(0, len(plan.points), plan, sums, out[row])


@kernel
def _to_grid(plan: Plan, on_points: Array, sums: Array, out: Array) -> None:
    for row in range(len(out)):
        _sweep_points(plan, on_points[row], sums)
        _read_grid(plan, sums, out[row])


@kernel
def _gradients(
    plan: Plan,
    on_grid: Array,
    on_points: Array,
    by_x: Array,
    x_is_on_grid: bool,
    grid_sums: Array,
    point_sums: Array,
    ties: Array,
    by_grid: Array,
    by_points: Array,
) -> float:
    """Fill ``by_x``, add to ``by_grid`` and ``by_points``, and return the temperature's share."""
    tension = 0.0
    for row in range(len(by_x)):
        _sweep_grid(plan, on_grid[row], grid_sums)
        _sweep_points(plan, on_points[row], point_sums)
        if x_is_on_grid:
            _read_grid(plan, point_sums, by_x[row])
        else:
            _read_points(0, len(plan.points), plan, grid_sums, by_x[row])
        _sum_equal_nodes(plan, on_grid[row], ties)
        tension += _pull_on_points(plan, on_points[row], grid_sums, ties, by_points)
        _pull_on_grid(plan, on_grid[row], point_sums, ties, by_grid)
        tension += _tension_between_nodes(plan, grid_sums, point_sums)
    return tension


@kernel
def _load_grid(start: int, stop: int, plan: Plan, values: Array, sums: Array) -> None:
    """A node's own value counts on both of its sides."""
    nodes = sums[start + 1 :]
    for c, anchor in enumerate(plan.order[start:stop]):
        nodes[c, LEFT] = nodes[c, RIGHT] = values[anchor]


@kernel
def _sweep_grid(plan: Plan, values: Array, sums: Array) -> None:
    _load_grid(0, len(plan.grid), plan, values, sums)
    _carry(plan.decays, sums)


@kernel
def _sweep_points(plan: Plan, values: Array, sums: Array) -> None:
    """A point that sits on a node counts on that node's right."""
    sums[:] = 0.0
    for i, c in enumerate(plan.cells):
        value = values[plan.visits[i]]
        sums[c, RIGHT] += plan.weights[i, LEFT] * value
        sums[c + 1, LEFT] += plan.weights[i, RIGHT] * value
    _carry(plan.decays, sums)


@kernel
def _carry(decays: Array, sums: Array) -> None:
    """Both scans share a loop, so that each runs while the other waits for its last result."""
    from_left = from_right = 0.0
    sums[0] = sums[-1] = 0.0
    last = len(decays) - 1
    for c in range(last):
        from_left = from_left * decays[c] + sums[c + 1, LEFT]
        sums[c + 1, LEFT] = from_left
        mirrored = np.uint32(last - c)
        from_right = from_right * decays[mirrored] + sums[mirrored, RIGHT]
        sums[mirrored, RIGHT] = from_right


@kernel
def _read_points(start: int, stop: int, plan: Plan, sums: Array, out: Array) -> None:
    weights, visits = plan.weights[start:stop], plan.visits[start:stop]
    for i, c in enumerate(plan.cells[start:stop]):
        out[visits[i]] = weights[i, LEFT] * sums[c, LEFT] + weights[i, RIGHT] * sums[c + 1, RIGHT]


@step
def _read_grid(plan: Plan, sums: Array, out: Array) -> None:
    for c, anchor in enumerate(plan.order):
        out[anchor] = sums[c + 1, LEFT] + sums[c + 1, RIGHT]


@step
def _sum_equal_nodes(plan: Plan, values: Array, ties: Array) -> None:
    """Total each run of equal nodes at its last one, which is the cell of the points on it."""
    total = 0.0
    for c, anchor in enumerate(plan.order):
        total = values[anchor] + (total if plan.nodes[c] == plan.nodes[c + 1] else 0.0)
        ties[c + 1, GRID], ties[c + 1, POINTS] = total, 0.0


@step
def _pull_on_points(plan: Plan, values: Array, grid_sums: Array, ties: Array, pull: Array) -> float:
    """Add each point's gradient to ``pull``, and total the points on each node in ``ties``.

    Returns the share of the temperature's gradient that lies between points and their neighbours.
    """
    tension = 0.0
    for i, c in enumerate(plan.cells):
        anchor = plan.visits[i]
        point, left_node, right_node = plan.points[anchor], plan.nodes[c], plan.nodes[c + 1]
        left = plan.weights[i, LEFT] * grid_sums[c, LEFT]
        right = plan.weights[i, RIGHT] * grid_sums[c + 1, RIGHT]
        tension += values[anchor] * (
            left * distance(left_node, point, plan.temperature)
            + right * distance(point, right_node, plan.temperature)
        )
        if point == left_node:
            left -= ties[c, GRID]
            ties[c, POINTS] += values[anchor]
        pull[anchor] += values[anchor] * (right - left)
    return tension


@step
def _pull_on_grid(plan: Plan, values: Array, point_sums: Array, ties: Array, pull: Array) -> None:
    tied = 0.0
    for c in range(len(plan.order), 0, -1):
        if plan.nodes[c] != plan.nodes[c + 1]:
            tied = ties[c, POINTS]
        anchor = plan.order[c - 1]
        pull[anchor] += values[anchor] * (point_sums[c, RIGHT] - tied - point_sums[c, LEFT])


@step
def _tension_between_nodes(plan: Plan, grid_sums: Array, point_sums: Array) -> float:
    """The rest of the temperature's gradient: each gap, times all that crosses it.

    The shorter ``sum(anchors * their gradients)`` cancels badly for anchors far from 0.
    """
    tension = 0.0
    for c, decay in enumerate(plan.decays):
        crossing = (
            grid_sums[c, LEFT] * point_sums[c + 1, RIGHT]
            + point_sums[c, LEFT] * grid_sums[c + 1, RIGHT]
        )
        tension += crossing * decay * distance(plan.nodes[c], plan.nodes[c + 1], plan.temperature)
    return tension
