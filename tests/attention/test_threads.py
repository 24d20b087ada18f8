import multiprocessing
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

from lapis_snn.functional import lapis_attention
from lapis_snn.ops import threads
from lapis_snn.ops.attention import cpu
from tests.attention.cases import assert_matches_reference, problem, values_and_gradients

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")


@pytest.fixture(params=["torch's team", "own pool"], autouse=True)
def three_threads(request, monkeypatch):
    if request.param == "own pool":
        monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    monkeypatch.setattr(cpu, "THREAD_WORK", 1)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(before)


def test_ranges_cover_the_work_once_and_run_side_by_side():
    meeting, seen = threading.Barrier(3, timeout=60), []

    def body(start, stop, offset):
        meeting.wait()
        seen.extend(range(start + offset, stop + offset))

    threads.parallel_for(body, 10, 100)
    assert sorted(seen) == list(range(100, 110))


def test_short_lived_callers_leave_nothing_behind():
    own, kept, meeting = threading.local(), [], threading.Barrier(3, timeout=60)

    def body(start, stop):
        meeting.wait()
        if not threading.current_thread().name.startswith("lapis-snn"):
            own.memory = torch.zeros(1)
            kept.append(weakref.ref(own.memory))

    caller = threading.Thread(target=threads.parallel_for, args=(body, 3))
    caller.start()
    caller.join()
    assert kept
    assert all(memory() is None for memory in kept)


def test_little_work_stays_in_one_range():
    spans = []
    threads.parallel_for(lambda *span: spans.append(span), 10, grain=6)
    assert spans == [(0, 10)]


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.parallel_for(lambda start, stop: 1 / (stop - 9), 9)


@pytest.mark.parametrize("shape", [(1, 1, 70, 430, 9, 5), (2, 2, 20, 100, 9, 5)], ids=str)
def test_few_heads_are_shared_among_threads(shape):
    assert cpu._key_parts(shape[0] * shape[1], shape[3]) == 3
    assert_matches_reference(*problem(shape, masked=True))


def test_python_threads_get_their_own_answers():
    problems = [problem((2, 2, 40, 70, 8, 8))[:4] for _ in range(8)]

    def solve(inputs):
        return values_and_gradients(inputs, torch.ones(2, 2, 40, 8))

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(solve, problems))
    torch.testing.assert_close(together, [solve(inputs) for inputs in problems])


@needs_fork
def test_a_forked_loader_works_after_the_parent_has_used_its_threads():
    inputs = problem((2, 2, 40, 40, 8, 8))[:4]
    expected = lapis_attention(*inputs)
    loader = DataLoader(
        [0],
        collate_fn=lambda _: lapis_attention(*inputs),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert torch.equal(next(iter(loader)), expected)


@needs_fork
def test_a_forked_child_that_keeps_its_thread_count_does_not_hang():
    inputs = problem((2, 2, 40, 40, 8, 8))[:4]
    expected = lapis_attention(*inputs).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(lapis_attention(*inputs).tolist() != expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0
