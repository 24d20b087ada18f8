"""Train, convert and score a DVS recipe, and print its row of the table in docs/results/events.md.

    python -m benchmarks.studies.dvs_recipes dvs-gesture --root data --device cuda --workers 8
    python -m benchmarks.studies.dvs_recipes cifar10-dvs --root data --image-size 32 --epochs 3

Any other option goes to ``lapis-snn train``. The same command continues a run that was cut off.
"""

import argparse
import contextlib
import io
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import describe_machine, print_table
from lapis_snn import cli


def figures(*command: str) -> dict[str, Any]:
    with contextlib.redirect_stdout(printed := io.StringIO()):
        status = cli.main([*command, "--json"])
    if status:
        sys.exit(printed.getvalue() or status)
    return json.loads(printed.getvalue())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", choices=("dvs-gesture", "cifar10-dvs"))
    parser.add_argument("--root", required=True, help="in any layout that load_split knows")
    parser.add_argument("--keep-in", type=Path, default=Path(), help="the folder for both models")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workers", default="0")
    args, changes = parser.parse_known_args(argv)

    data = ["--data", args.data, "--root", args.root, "--workers", args.workers]
    qnn, snn = (str(args.keep_in / f"{args.data}-{x}.safetensors") for x in ("qnn", "snn"))
    trained = figures("train", *data, *changes, "--device", args.device, "--resume", "--out", qnn)
    converted = figures("convert", qnn, *data, "--out", snn)
    scored = figures("evaluate", snn, *data)
    row = [
        args.data,
        f"`{' '.join(changes)}`" if changes else "none",
        f"{scored['samples']:,}",
        f"{trained['accuracy']:.1%}",
        f"{scored['accuracy']:.1%}",
        converted["mismatches"],
    ]
    header = ["Data", "Changes to the recipe", "Test recordings", "QNN", "SNN", "Mismatches"]
    print_table(describe_machine(), header, [row])


if __name__ == "__main__":
    main()
