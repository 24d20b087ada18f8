"""Under the compiler, in workers and threads, and in a new process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from lapis_snn import functional as F
from lapis_snn.nn import LaplexLinear
from tests.laplex.formula import assert_same, dense_product, problem
from tests.laplex.test_gram import dense_gram, gram_problem
from tests.laplex.test_linear import by_formula, outcome
from tests.support import ROOT


def compiled(function, **options):
    torch.compiler.reset()
    # torch 2.3 breaks the graph at the question of whether torch.func is active.
    whole = torch.__version__ >= "2.4"
    return torch.compile(function, fullgraph=whole, backend="aot_eager", **options)


@pytest.mark.parametrize("laplex", ["cpu", "accelerator"], indirect=True)
def test_the_product_compiles_to_one_graph_that_still_checks_its_anchors(laplex):
    product = compiled(lambda x, a, b, **kernel: laplex(x, a, b, **kernel))
    arguments = problem(5, 8, phases=True)
    assert_same(product, dense_product, arguments)
    arguments["a"][0] = torch.nan
    with pytest.raises(ValueError, match="anchors must be finite"):
        product(**{name: value.requires_grad_() for name, value in arguments.items()})


def test_a_compiled_product_takes_new_sizes_and_shared_anchors():
    product = compiled(lambda x, a: F.laplex(x, a, a, temperature=0.5), dynamic=True)
    for size in (5, 9):
        arguments = {"x": torch.randn(3, size).double(), "a": torch.randn(size).double()}
        assert_same(product, lambda x, a: dense_product(x, a, a, temperature=0.5), arguments)


def test_the_gram_matrix_compiles_to_one_graph():
    assert_same(compiled(F.laplex_gram), dense_gram, gram_problem(2, 9))


@pytest.mark.parametrize("features", [8, 300])
def test_a_compiled_layer_follows_its_anchors(features):
    layer = LaplexLinear(features, features, kernels=2).double()
    layer.out_scales = layer.in_scales
    fast = compiled(layer)
    for rows in (3, 40):
        x = torch.randn(rows, features).double()
        found = outcome(lambda _, x: fast(x), layer, x)
        torch.testing.assert_close(found, outcome(by_formula, layer, x))
        layer.in_anchors.data.neg_()


def test_python_threads_share_anchors_and_get_their_own_results():
    x, a, b = torch.randn(3, 500, dtype=torch.float64)
    temperatures = [1.0 + index % 3 for index in range(60)]
    expected = {t: dense_product(x, a, b, temperature=t) for t in set(temperatures)}
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda t: F.laplex(x, a, b, temperature=t), temperatures))
    torch.testing.assert_close(results, [expected[t] for t in temperatures])


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_forked_workers_multiply_after_the_parent_has_used_its_threads(three_threads):
    x, a, b = torch.randn(2, 8, 20_000), torch.randn(50), torch.randn(20_000)
    F.laplex(x, a, b)
    loader = DataLoader(
        x,
        batch_size=None,
        collate_fn=lambda rows: F.laplex(rows, a, b),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    expected = dense_product(x.double(), a.double(), b.double()).float()
    torch.testing.assert_close(torch.stack(list(loader)), expected)


NEW_PROCESS = """
import sys, torch
from lapis_snn import distributions, functional as F
assert not {"numba", "triton"} & set(sys.modules)
from numba.core.event import install_recorder
with install_recorder("numba:compile") as compilations:
    F.laplex(*torch.ones(3, 4, requires_grad=True)).sum().backward()
assert not compilations.buffer, compilations.buffer[0][1].data
assert "torch._dynamo" not in sys.modules
"""


def test_a_new_process_compiles_nothing():
    F.laplex(*torch.ones(3, 4, requires_grad=True)).sum().backward()
    subprocess.run([sys.executable, "-c", NEW_PROCESS], cwd=ROOT, check=True)
