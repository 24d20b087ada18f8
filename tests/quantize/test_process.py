"""Tracing leaves the process as it found it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from lapis_snn.converters import quantize
from tests.quantize.support import Apply, relative_error

FIRST_USE_OF_NUMBA = """
import math, torch
from lapis_snn.converters import freeze
from lapis_snn.nn import InputQuantizer, QuantizedLinear
# Wide enough for the quantiser's kernel to be loaded while the model is traced.
freeze(torch.nn.Sequential(InputQuantizer([2**14]), QuantizedLinear(2**14, 2)))
import numba
assert numba.njit(lambda x: math.log(x))(1.0) == 0
"""


def test_numba_works_after_tracing_has_imported_it(tmp_path):
    empty_cache = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FIRST_USE_OF_NUMBA], env=empty_cache, check=True)


def test_two_threads_quantize_at_once():
    call, x = nn.Module.__call__, torch.randn(32, 4)
    first_traces, second_traces, first_ended = (threading.Event() for _ in range(3))

    def convert(tracing, awaited):
        def wait(x):
            if not isinstance(x, torch.Tensor):
                tracing.set()
                awaited.wait(0.5)
            return x

        model = nn.Sequential(Apply(wait), nn.Linear(4, 3))
        error = relative_error(quantize(model, [x], 255)(x), model(x))
        first_ended.set()
        return error

    with ThreadPoolExecutor() as pool:
        first = pool.submit(convert, first_traces, second_traces)
        first_traces.wait(60)
        second = pool.submit(convert, second_traces, first_ended)
    assert max(first.result(), second.result()) < 0.03
    assert nn.Module.__call__ is call
