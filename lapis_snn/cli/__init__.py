"""The ``lapis-snn`` command. Each subcommand is a module with ``add_arguments`` and ``run``."""

import argparse
import contextlib
import json
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence

import torch

from lapis_snn import __version__
from lapis_snn.cli import convert, demo, evaluate, export, predict, train
from lapis_snn.cli.options import add_common_arguments
from lapis_snn.cli.own_files import check_replaceable
from lapis_snn.common.files import claiming
from lapis_snn.common.text import printable

COMMANDS = {
    "demo": demo,
    "train": train,
    "convert": convert,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
}
# Every option that names a file to write.
OUTPUTS = ("out", "save_qnn", "plot")

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 for a failure, or 130 after Ctrl-C."""
    args = _parser().parse_args(argv)
    torch.manual_seed(args.seed)
    try:
        # Standard output holds the result alone, whatever a library may print.
        with _logging_to_stderr(), contextlib.redirect_stdout(sys.stderr), _claim(args):
            _check_outputs(args)
            result = COMMANDS[args.command].run(args)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        return _fail(args.command, str(error))
    except (MemoryError, RuntimeError) as error:
        # On the CPU, torch has no class of its own for this.
        known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
        if not known and "DefaultCPUAllocator" not in str(error):
            raise
        return _fail(args.command, "out of memory; use a smaller batch, model or image size")
    except KeyboardInterrupt:
        advice = "; the same command with --resume continues" if args.command == "train" else ""
        print(f"lapis-snn {args.command}: interrupted{advice}", file=sys.stderr)
        return 130
    if _is_first_process():
        _show(json.dumps(result.figures) if args.json else result.text)
    return int(result.failed)


def _is_first_process() -> bool:
    return os.environ.get("LOCAL_RANK") is None or os.environ.get("RANK") == "0"


def _check_outputs(args: argparse.Namespace) -> None:
    if args.force or getattr(args, "dry_run", False):
        return
    for option in OUTPUTS:
        if path := getattr(args, option, None):
            check_replaceable(path)


def _claim(args: argparse.Namespace) -> contextlib.AbstractContextManager[None]:
    out = getattr(args, "out", None)
    return claiming(out) if out and _is_first_process() else contextlib.nullcontext()


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def _fail(command: str, message: str) -> int:
    print(f"lapis-snn {command}: error: {_printable_lines(message)}", file=sys.stderr)
    return 1


def _show(text: str) -> None:
    # A class's or a file's name may hold characters that the terminal lacks.
    encoding, text = sys.stdout.encoding or "utf-8", _printable_lines(text)
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # The reader, such as head, has had enough. Python would flush again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lapis-snn", description="Train networks, and run them with at most one spike a neuron."
    )
    parser.add_argument("--version", action="version", version=f"lapis-snn {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        # An abbreviation that works today could become ambiguous with the next option.
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        add_common_arguments(command)
    return parser


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _printable_lines(super().format(record))


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("lapis_snn"), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Printable())
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        # A command opens a folder once for each part.
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        logger.warning("warning: %s", message)

    handler.addFilter(is_new)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
