"""Check whole jobs and every kernel on a GPU, and time the kernels: python -m benchmarks gpu

It goes on after a failure, and ends with one table within 8 minutes. ``--device cpu`` runs the
same jobs without a GPU.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.device import jobs, kernels
from benchmarks.device.isolated import PASSED, Check, run_checks
from benchmarks.harness import print_table, processor
from lapis_snn.common.extras import require

SECONDS_EACH, SECONDS_IN_ALL = 150, 460
JOBS: dict[str, Callable[[str], str]] = {
    "`train`, mixed precision": jobs.train_in_mixed_precision,
    "`quantize`": jobs.quantize_float_models,
    "`freeze`": jobs.freeze_and_compare_with_the_cpu,
    "`verify`": jobs.verify_spikes,
    "`distill`": jobs.distill_spoiled_weights,
    "token merging": jobs.merge_tokens,
    **{host: partial(jobs.run_in_host, host) for host in ("spikingjelly", "snntorch")},
}


def checks_for(device: str) -> dict[str, Check]:
    """The most telling come first, in case time runs out."""
    work = JOBS | {f"time of {name}": partial(kernels.time_case, name) for name in kernels.CASES}
    threads = torch.get_num_threads()
    checks: dict[str, Check] = {
        name: partial(_on_threads, threads, job, device) for name, job in work.items()
    }
    if device != "cpu":
        for path in sorted(Path(__file__).parent.parent.glob("tests/gpu/test_*.py")):
            checks[f"tests/gpu/{path.name}"] = partial(_run_tests, path)
    return checks


def _on_threads(threads: int, job: Callable[[str], str], device: str) -> str:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return job(device)


def _run_tests(path: Path) -> str:
    status = require("pytest", "test").main(["-q", str(path)])
    return jobs.expect(status == 0, f"pytest ended with status {int(status)}")


def main(device: str | None = None) -> None:
    if device != "cpu" and not torch.cuda.is_available():
        if device is not None:
            raise RuntimeError("there is no CUDA device; --device cpu runs the jobs without one")
        print("\nThere is no CUDA device, so the GPU's checks and times are left out.")
        return
    device, outcomes = device or "cuda", []
    for outcome in run_checks(checks_for(device), SECONDS_EACH, SECONDS_IN_ALL):
        print(f"{outcome.check}: {outcome.result}", flush=True)
        outcomes.append(outcome)
    name = f"{processor()}, small timings" if device == "cpu" else torch.cuda.get_device_name()
    print_table(
        f"{name}. 2 x a peer means twice as fast as that peer.",
        ("Check", "Result", "Seconds", "Found"),
        outcomes,
    )
    if failed := [outcome.check for outcome in outcomes if outcome.result != PASSED]:
        raise SystemExit(f"these checks did not pass: {', '.join(failed)}")
