import subprocess
import sys

import pytest

from lapis_snn.common.extras import require


def test_importing_the_package_loads_nothing_heavy():
    script = "import sys, lapis_snn; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    heavy = {"spikingjelly", "snntorch", "tonic", "lava", "nir", "h5py", "sklearn"}
    assert "lapis_snn" in loaded
    assert (heavy | {"numba", "triton", "matplotlib"}).isdisjoint(loaded)


def test_a_missing_extra_gives_the_pip_command():
    with pytest.raises(ImportError, match=r'pip install "lapis-snn\[tonic\]"'):
        require("a_library_that_nobody_has", "tonic")
