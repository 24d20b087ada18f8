"""Time lapis-snn beside its peers: python -m benchmarks [NAME ...]"""

import argparse
import importlib
import pkgutil
import sys
import traceback

import torch

import benchmarks
from benchmarks.harness import describe_machine

NAMES = [
    module.name
    for module in pkgutil.iter_modules(benchmarks.__path__)
    if not module.ispkg and module.name not in ("__main__", "harness")
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--threads", type=int, default=2, help="for every contender (default 2)")
    parser.add_argument("--device", choices=("cuda", "cpu"), help="for gpu (default cuda)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(NAMES)}")
    if arguments.device and "gpu" not in (arguments.names or NAMES):
        parser.error("--device is only for the benchmark gpu")
    if arguments.threads < 1:
        parser.error(f"--threads must be 1 or more, got {arguments.threads}")

    torch.set_num_threads(arguments.threads)
    print(describe_machine())
    failed = []
    for name in arguments.names or NAMES:
        options = {"device": arguments.device} if name == "gpu" else {}
        try:
            importlib.import_module(f"benchmarks.{name}").main(**options)
        except SystemExit as stop:
            print(stop, file=sys.stderr)
            failed.append(name)
        except Exception:  # One missing peer or one disagreement should not hide the other results.
            traceback.print_exc()
            failed.append(name)
    if failed:
        sys.exit(f"these benchmarks failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
