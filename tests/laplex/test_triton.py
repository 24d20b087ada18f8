import os
import subprocess
import sys

import pytest
import torch

from lapis_snn import functional as F
from tests.support import ROOT, need

need("triton.backends")  # Triton 3: older ones cannot interpret a scan.


@pytest.mark.slow
def test_the_kernels_match_the_formula_on_a_gpu_or_in_the_interpreter():
    interpret = {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [sys.executable, "-m", "tests.laplex.triton_cases"]
    subprocess.run(command, cwd=ROOT, env=os.environ | interpret, check=True)


def test_triton_refuses_cpu_tensors_outside_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="needs CUDA tensors"):
        F.laplex(*torch.ones(3, 2), backend="triton")
