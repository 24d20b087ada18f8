"""The kernels' sort and search, against numpy's."""

import numpy as np
import pytest
import torch

from lapis_snn.ops.laplex import cpu_sort, plan

SPREADS = {
    "normal": lambda x, info: x,
    "ties and both zeros": lambda x, info: x.round(),
    "all equal": lambda x, info: 0 * x + 1,
    "one outlier": lambda x, info: np.r_[x[1:], 1e30],
    "the largest": lambda x, info: x.clip(-1, 1) * info.max,
    "subnormal": lambda x, info: x.round() * info.smallest_subnormal,
    "every size": lambda x, info: np.sign(x) * np.exp(x.clip(-4, 4) * 20),
}


@pytest.mark.parametrize("spread", SPREADS)
@pytest.mark.parametrize("size", [1, 70, 5000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_anchors_are_ordered_and_points_found_however_they_are_spread(spread, size, dtype):
    grid, others = (
        SPREADS[spread](x, np.finfo(dtype)).astype(dtype)
        for x in torch.randn(2, size).double().numpy()
    )
    assert np.array_equal(cpu_sort.argsort(grid), grid.argsort(kind="stable"))
    points = np.concatenate([others, -others, grid, np.array([-np.finfo(dtype).max], dtype)])
    cells = plan._make_plan(grid, points, 1.0).cells
    assert np.array_equal(cells, np.sort(grid).searchsorted(points, "right"))
