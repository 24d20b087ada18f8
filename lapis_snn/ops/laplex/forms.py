"""Which way of computing a `LaplexLinear` is quickest for its size and its batch."""

from typing import Literal

#: Build the matrix, scan all kernels in one call, or call `laplex` once for each kernel.
Form = Literal["matrix", "fused", "separate"]

#: The batch that stands in where the choice must not depend on the real one.
USUAL_ROWS = 128
# A matrix of this many entries is built and applied sooner than each kernel is scanned apart.
_SMALL_MATRIX = 2**16
# The fused scans hold 256 bytes for each anchor, in each thread.
_MOST_FUSED = 2**17


def form_without_fusing(inputs: int, outputs: int) -> Form:
    """The choice on other devices than the CPU, and under tracers and transforms."""
    return "matrix" if inputs * outputs <= _SMALL_MATRIX else "separate"


def form_on_cpu(inputs: int, outputs: int, kernels: int, rows: int, is_kept: bool) -> Form:
    """The form with the least estimated time. ``is_kept`` says that one matrix serves many calls.

    The estimates are nanoseconds on one thread of an AMD EPYC. They only need to be good where
    two forms are far apart.
    """
    entries, anchors = inputs * outputs, inputs + outputs
    if anchors > _MOST_FUSED or (anchors > 2**13 and rows < 8):
        # The fused scans sort in every call, and take as long for one sample as for 32.
        return "separate"
    if entries > _SMALL_MATRIX:
        return "fused"
    scanning = kernels * anchors * (100 + rows)
    building = 0 if is_kept else kernels * (300_000 + 30 * entries)
    return "matrix" if building + rows * entries / 12 < scanning else "fused"
