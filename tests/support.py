"""What tests need from outside: host libraries, real data and the example scripts."""

import importlib
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).resolve().parent.parent


def unavailable(reason):
    """Skip on a contributor's machine; fail in CI, where everything must be present."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError as error:
        return unavailable(f"{module} cannot be imported: {error}")


def real_data():
    folder = os.environ.get("LAPIS_SNN_DATA")
    if not folder or not Path(folder).is_dir():
        unavailable("set LAPIS_SNN_DATA to the folder of real data sets (see CONTRIBUTING.md)")
    return Path(folder).resolve()


def run_example(name, *arguments):
    """Run a script of examples/ as its user would, and return its globals."""
    script = ROOT / "examples" / name
    with mock.patch.object(sys, "argv", [str(script), *map(str, arguments)]):
        return runpy.run_path(str(script), run_name="__main__")


def outputs(network, x):
    """What each layer of a network gives, by its name."""
    return {layer.name: value for layer, value in network.trace(x)}
