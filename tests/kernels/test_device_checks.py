"""python -m benchmarks gpu, with the CPU as its device."""

import os
import time
from functools import partial

import pytest

from benchmarks import gpu
from benchmarks.device.isolated import FAILED, NOT_RUN, PASSED, run_checks
from tests.attention.cases import run_python
from tests.support import need


def test_checks_go_on_in_a_new_process_after_an_error_and_a_crash():
    checks = {
        "first": os.getpid,
        "second": os.getpid,
        "raises": partial(int, "a|b"),
        "third": os.getpid,
        "crashes": partial(os._exit, 1),
        "last": os.getpid,
    }
    outcomes = {x.check: x for x in run_checks(checks, each=60, in_all=240)}
    assert [x.result for x in outcomes.values()] == [PASSED, PASSED, FAILED, PASSED, FAILED, PASSED]
    assert outcomes["raises"].found.startswith("ValueError: invalid literal")
    assert outcomes["crashes"].found == "its process died"
    first, second, *later = (x.found for x in outcomes.values() if x.result == PASSED)
    assert first == second and len({os.getpid(), first, *later}) == 4


def test_a_hang_is_ended_and_checks_without_time_are_listed():
    hang = partial(time.sleep, 600)
    assert [x.result for x in run_checks({"a": hang, "b": hang}, 0.1, 600)] == [FAILED, FAILED]
    assert [x.result for x in run_checks({"a": hang, "b": hang}, 600, 0.5)] == [FAILED, NOT_RUN]


def test_a_failure_still_gives_the_whole_table(monkeypatch, capsys):
    checks = {"bad": partial(int, "x"), "good": partial(str, "fine")}
    monkeypatch.setattr(gpu, "checks_for", lambda device: checks)
    with pytest.raises(SystemExit, match=r"did not pass: bad$"):
        gpu.main("cpu")
    bad, good = capsys.readouterr().out.splitlines()[-2:]
    assert bad.startswith("| bad | FAILED |") and good.endswith("| fine |")


@pytest.mark.slow
def test_every_job_and_timing_passes_on_the_cpu():
    need("spikingjelly"), need("snntorch")
    printed = run_python("-m", "benchmarks", "gpu", "--device", "cpu", "--threads", "1")
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| ")][2:]
    assert [row[:2] for row in rows] == [[f"| {name}", PASSED] for name in gpu.checks_for("cpu")]
