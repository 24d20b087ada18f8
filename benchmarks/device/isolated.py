"""Running checks in another process, so that no error, crash or hang stops those that follow."""

import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from typing import NamedTuple

#: Says what it found, or raises. It must be fit to pickle.
Check = Callable[[], str]

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "NOT RUN"
_SECONDS_TO_CLEAN_UP = 5


class Outcome(NamedTuple):
    check: str
    result: str
    seconds: float
    found: str


def run_checks(checks: Mapping[str, Check], each: float, in_all: float) -> Iterator[Outcome]:
    """Give each check at most ``each`` seconds, and all together ``in_all``.

    One process serves until a check fails. An error on a GPU can spoil every later call in its
    process, so the next check then gets a new one.
    """
    deadline, waiting = time.monotonic() + in_all, list(checks)
    context = multiprocessing.get_context("spawn")
    while waiting and time.monotonic() < deadline:
        answers, sender = context.Pipe(duplex=False)
        worker = context.Process(target=_work, args=([checks[x] for x in waiting], sender))
        worker.start()
        sender.close()
        try:
            result = PASSED
            while waiting and result == PASSED and (began := time.monotonic()) < deadline:
                limit = min(each, deadline - began)
                if answers.poll(limit):
                    result, found = _answer(answers)
                else:
                    worker.kill()
                    result, found = FAILED, f"no answer in {limit:.0f} s"
                yield Outcome(waiting.pop(0), result, time.monotonic() - began, found)
            worker.join(_SECONDS_TO_CLEAN_UP)
        finally:
            worker.kill()
            worker.join()
            answers.close()
    for name in waiting:
        yield Outcome(name, NOT_RUN, 0.0, f"the {in_all:g} s for all checks were spent")


def _answer(answers: Connection) -> tuple[str, str]:
    try:
        return answers.recv()
    except (EOFError, BrokenPipeError):
        return FAILED, "its process died"


def _work(checks: list[Check], sender: Connection) -> None:
    for check in checks:
        try:
            sender.send((PASSED, check()))
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0].replace("|", "/")
            sender.send((FAILED, f"{type(error).__name__}: {first_line}"))
            return
