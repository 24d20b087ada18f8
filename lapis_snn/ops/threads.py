"""Running a kernel on torch's share of the cores."""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

_importing_process = os.getpid()
_TeamJob = ctypes.CFUNCTYPE(None, ctypes.py_object)
_call_job = _TeamJob(lambda job: job())
_this_thread = threading.local()


def parallel_for(body: Callable[..., None], count: int, *args: Any, grain: int = 1) -> None:
    """Call ``body(start, stop, *args)`` on disjoint ranges that cover ``range(count)``.

    There is one range for each of torch's threads, but none shorter than ``grain``: waking a
    thread costs tens of microseconds. ``body`` must release the GIL to gain from them.
    """
    threads = min(torch.get_num_threads(), count // grain)
    if threads <= 1:
        body(0, count, *args)
        return

    ranges = deque((count * t // threads, count * (t + 1) // threads) for t in range(threads))
    errors: list[BaseException] = []
    finished: list[int] = []

    def work() -> None:
        try:
            while span := _take(ranges):
                body(*span, *args)
                finished.append(span[0])
        except BaseException as error:
            errors.append(error)

    _run_on_threads(work, threads)
    if errors:
        raise errors[0]
    if len(finished) < threads:
        # ctypes swallows an interrupt that arrives just as it enters a callback.
        raise KeyboardInterrupt


def _take(ranges: deque[tuple[int, int]]) -> tuple[int, int] | None:
    try:
        return ranges.popleft()
    except IndexError:
        return None


@_TeamJob
def _call_job_and_stay(job: Callable[[], None]) -> None:
    """Spare ctypes making and destroying Python's state for this thread in each call."""
    if not hasattr(_this_thread, "stays"):
        # A claim that is never given back keeps the state.
        ctypes.pythonapi.PyGILState_Ensure()
        _this_thread.stays = True
    job()


def _run_on_threads(work: Callable[[], None], threads: int) -> None:
    # Torch's OpenMP threads spin after each operator, and would take the cores from a pool of
    # ours. A forked child cannot use them: it inherits the team's records but not its threads.
    start_team = _openmp_entry() if os.getpid() == _importing_process else None
    if start_team:
        # Any other thread's team ends with it, and would leave its states behind.
        is_main = threading.current_thread() is threading.main_thread()
        # A smaller team than torch's would make OpenMP end threads and start them again.
        start_team(_call_job_and_stay if is_main else _call_job, work, torch.get_num_threads(), 0)
        return
    pool = _pool(os.getpid())
    helpers = [pool.submit(work) for _ in range(threads - 1)]
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@cache
def _openmp_entry() -> Callable[..., None] | None:
    """The function that starts a parallel region in the OpenMP library that torch links."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        entry = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    entry.argtypes = (_TeamJob, ctypes.py_object, ctypes.c_uint, ctypes.c_uint)
    entry.restype = None
    return entry


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix=f"lapis-snn-{process}")
