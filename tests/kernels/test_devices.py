"""What a GPU needs of the operators, checked without one."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lapis_snn import functional as F
from lapis_snn.nn import LaplexLinear
from lapis_snn.ops.attention import chunked, operator
from lapis_snn.ops.laplex import checks, scan
from tests.attention.cases import run_python
from tests.support import need


def recent_triton():
    if tuple(map(int, need("triton").__version__.split(".")[:2])) < (3, 4):
        pytest.skip("checking without a GPU needs triton 3.4")


@pytest.mark.slow
def test_the_triton_kernels_pass_their_tests_in_the_interpreter():
    recent_triton()
    assert " passed" in run_python("-m", "pytest", "-q", "tests/gpu", TRITON_INTERPRET=1)


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.slow
def test_the_triton_kernels_fit_in_registers_and_in_any_cards_shared_memory(capability):
    recent_triton()
    lines = run_python("-m", "tests.kernels.compile_triton", str(capability)).splitlines()
    kernels = {report["kernel"]: report for report in map(json.loads, lines)}
    assert len(kernels) == 12
    assert not [x for x in kernels.values() if x["spilled"] or x["shared"] > 48 * 1024]
    products = {"mix", "pull", "value_gradients"} if capability >= 80 else set()
    assert {name for name, x in kernels.items() if x["tensor_cores"]} == products


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.add(function.__name__.partition(".")[0])
        return function(*arguments, **options or {})


@pytest.mark.parametrize("outputs", [10, 300])
def test_laplex_reads_no_value_from_another_device_and_indexes_by_index_select(outputs):
    layer = LaplexLinear(300, outputs, kernels=1, device="meta")
    with Operations() as seen:
        layer(torch.empty(2, 300, device="meta")).sum().backward()
        F.laplex_gram(
            layer.out_anchors[0], layer.in_anchors[0], layer.in_scales[0]
        ).sum().backward()
    assert "index_select" in seen.names
    assert seen.names.isdisjoint({"laplex_check", "_local_scalar_dense", "index", "index_put"})


@pytest.mark.parametrize(
    ("anchor", "temperature"), [(torch.nan, 1), (torch.inf, 1), (0, 0), (0, -1), (0, torch.inf)]
)
def test_there_a_bad_anchor_or_temperature_makes_every_result_nan(anchor, temperature):
    a, b = torch.tensor([0.0, 1e6]), torch.tensor([-1e6, 1.0, anchor])
    spoiled = checks.spoil_if_bad(torch.tensor(float(temperature)).double(), a, b)
    assert scan.product(torch.ones(1, 3), a, b, spoiled).isnan().all()


def test_attention_reads_no_tau_from_another_device():
    with torch._subclasses.FakeTensorMode():
        assert operator._usable_tau(torch.empty(2, device="cuda")).is_cuda


def test_the_fallback_makes_few_chunks_on_a_gpu():
    q = torch.empty(32, 12, 197, 64, device="meta")
    assert len(list(chunked._chunks(q, q))) == 8
