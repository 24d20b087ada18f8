import platform
import re

import pytest
import torch

from lapis_snn.functional import lapis_attention
from lapis_snn.ops import backends, vector
from lapis_snn.ops.attention import operator
from tests.attention.cases import SHAPES, problem, run_python
from tests.support import need

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")
CUDA = torch.device("cuda")


def check(name, **environment):
    return run_python("-m", "tests.attention.other_targets", name, **environment)


@pytest.mark.slow
def test_the_portable_form_matches_the_reference():
    assert check("match_reference", NUMBA_CPU_NAME="generic").split() == ["portable"]


@pytest.mark.skipif(vector.INSTRUCTION_SET == "portable", reason="needs AVX2")
@pytest.mark.slow
def test_the_other_x86_form_matches_the_reference(tmp_path):
    if vector.INSTRUCTION_SET == "avx2":
        assert check("emulate_avx512", NUMBA_CACHE_DIR=tmp_path).split() == ["avx512"]
    else:
        haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
        assert check("match_reference", **haswell).split() == ["avx2"]


@on_x86
@pytest.mark.slow
def test_the_avx512_form_compiles_to_512_bit_instructions(tmp_path):
    skylake = {"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512bw"}
    assembly = check("compile_forward", NUMBA_CACHE_DIR=tmp_path, **skylake)
    assert re.search(r"vpsadbw.*zmm", assembly)
    assert re.search(r"vfmadd.*zmm", assembly)


def test_triton_on_the_cpu_is_refused_outside_the_interpreter(monkeypatch):
    need("triton")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        lapis_attention(*problem(SHAPES[1])[:4], backend="triton")


class FakeCard:
    """The real trial, with the CPU kernel standing in for Triton's and ``fault`` applied to it."""

    def __init__(self, fault):
        self.fault, self.trials = fault, 0

    def __call__(self, backend, device):
        if backend == "reference":
            return operator.trial(backend, device)
        self.trials += 1
        return self.fault(operator.trial("cpu", torch.device("cpu")))


@pytest.fixture
def no_verdicts(monkeypatch):
    monkeypatch.setattr(backends, "_verdicts", {})


def test_auto_takes_a_sound_kernel_after_one_trial(no_verdicts):
    card = FakeCard(lambda results: results)
    with torch.inference_mode(), torch.autocast("cpu"):
        chosen = [backends.choose_backend("auto", CUDA, "attention", card) for _ in range(2)]
    assert (chosen, card.trials) == (["triton", "triton"], 1)


@pytest.mark.parametrize(
    "fault",
    [lambda results: [*results[:-1], results[-1] * 1.01], lambda results: 1 / 0],
    ids=["a wrong gradient", "a crash"],
)
def test_auto_warns_once_and_falls_back_from_a_faulty_kernel(fault, no_verdicts):
    card = FakeCard(fault)
    with pytest.warns(RuntimeWarning, match="failed its check") as warnings:
        chosen = [backends.choose_backend("auto", CUDA, "attention", card) for _ in range(2)]
    assert (chosen, card.trials, len(warnings)) == (["fallback", "fallback"], 1, 1)


def test_other_devices_get_the_fallback():
    assert backends.choose_backend("auto", torch.device("mps"), "attention", None) == "fallback"
