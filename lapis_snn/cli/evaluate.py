"""Score a saved QNN, integer network or SNN on a test set."""

import argparse
import json
import logging
import math
from collections.abc import Iterable
from typing import Any

from lapis_snn import energy, faults, load, plot
from lapis_snn.cli.input_range import check_split
from lapis_snn.cli.options import (
    Result,
    add_data_arguments,
    check_output,
    held_out_split,
    on_device,
)
from lapis_snn.cli.seen_samples import without_training_samples
from lapis_snn.common.files import as_path
from lapis_snn.converters.freeze import as_frozen
from lapis_snn.datasets import Split
from lapis_snn.datasets.model_data import is_for_streams
from lapis_snn.nn.uncert.scores import SCORES
from lapis_snn.training import evaluate, evaluate_stream
from lapis_snn.training.evaluation import batches
from lapis_snn.uncert import sweep

logger = logging.getLogger(__name__)

_NEED_KEEP = ("score", "blocks", "mode")
_LONGEST_PRICES = 2**16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a saved model, or a shipped one's name")
    add_data_arguments(parser)
    parser.add_argument("--energy", action="store_true", help="estimate the SNN's energy as well")
    parser.add_argument(
        "--prices",
        metavar="TABLE",
        help=f"for --energy: {', '.join(energy.PRICES)}, or a JSON file (default: 45nm)",
    )
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="draw what --energy, --keep or --drop finds, or a stream's accuracy",
    )
    parser.add_argument(
        "--joined", action="store_true", help="play all recordings to one stream, with no reset"
    )
    uncert = parser.add_argument_group("token pruning, compared with the unpruned model")
    uncert.add_argument(
        "--keep", type=_share, nargs="+", metavar="SHARE", help="of the tokens, such as 0.8 0.5"
    )
    uncert.add_argument("--score", choices=SCORES, nargs="+", help="(default: uncert)")
    uncert.add_argument(
        "--blocks", type=int, nargs="+", metavar="N", help="from 0 (default: the last half)"
    )
    uncert.add_argument("--mode", choices=("prune", "merge"), help="(default: prune)")
    faulty = parser.add_argument_group("faults in the SNN, each alone, compared with none")
    for name, what in ("drop", "lost"), ("jitter", "moved by a step"):
        text = f"of the spikes that are {what}, such as 0.01 0.05"
        faulty.add_argument(f"--{name}", type=float, nargs="+", metavar="SHARE", help=text)


def run(args: argparse.Namespace) -> Result:
    if not args.keep and (given := [name for name in _NEED_KEEP if getattr(args, name)]):
        raise ValueError(f"--{given[0]} is about token pruning; add --keep, such as --keep 0.8")
    asked = [f"--{name}" for name in ("keep", "energy", "joined") if getattr(args, name)]
    asked += [f"--{name}" for name in ("drop", "jitter") if getattr(args, name)][:1]
    if len(asked) > 1:
        raise ValueError(f"{asked[0]} and {asked[1]} are two reports; ask for one at a time")
    if args.prices and not args.energy:
        raise ValueError("--prices is about energy; add --energy")
    prices = _prices(args.prices or "45nm")
    if args.plot:
        check_output(str(plot.check_picture_path(args.plot)), args.model)
    model = on_device(load(args.model), args.device)
    if args.joined and not is_for_streams(model):
        raise ValueError(f"--joined is for a model from train --frame-ms, and {args.model} is none")
    if args.plot and not (asked or is_for_streams(model)):
        raise ValueError(
            "--plot has nothing to draw; add --keep, such as --keep 0.8, --energy or --drop"
        )
    split = without_training_samples(model, held_out_split(model, args), args.data)
    check_split(model, split)
    if args.sensor and model.preprocessing:
        model.preprocessing = split.preprocessing
    if is_for_streams(model):
        if args.joined or not asked:
            return _as_streams(model, split, args)
        logger.info("%s takes one frame of each recording, its busiest, as a sample", asked[0])
    if args.drop or args.jitter:
        return _under_faults(model, batches(split, workers=args.workers, title="evaluate"), args)
    if not args.keep:
        score = evaluate(model, split, workers=args.workers, progress=True)
        text = f"{score.accuracy:.2%} on {score.samples:,} test samples"
        if not args.energy:
            return Result(score._asdict(), text)
        inputs = batches(split, workers=args.workers, title="count")
        report = energy.estimate(model, inputs, prices=prices)
        if args.plot:
            plot.write(report.plot(), args.plot)
        return Result(score._asdict() | {"energy": report.to_dict()}, f"{text}\n\n{report}")

    found = sweep(
        model,
        batches(split, workers=args.workers, title="evaluate"),
        keep=args.keep,
        score=args.score or "uncert",
        blocks=args.blocks,
        mode=args.mode or "prune",
        seed=args.seed,
    )
    if args.plot:
        plot.write(found.plot(), args.plot)
    return Result({"accuracy": found.rows[0].accuracy} | found.to_dict(), str(found))


def _as_streams(model: Any, split: Split, args: argparse.Namespace) -> Result:
    score = evaluate_stream(model, split, joined=args.joined, seed=args.seed, progress=True)
    if args.plot:
        plot.write(score.plot(), args.plot)
    running = f"{score.middle:.2%} at a recording's middle, and {score.end:.2%} at its end"
    if args.joined:
        text = f"{score.samples:,} test recordings as one stream: {running}"
    else:
        text = f"{score.accuracy:.2%} on {score.samples:,} whole test recordings\n"
        text += f"each as a stream: {running}"
    return Result(score._asdict(), text)


def _under_faults(model: Any, samples: Iterable[Any], args: argparse.Namespace) -> Result:
    drop, jitter = args.drop or (), args.jitter or ()
    found = faults.sweep(as_frozen(model), samples, drop=drop, jitter=jitter, seed=args.seed)
    if args.plot:
        plot.write(found.plot(), args.plot)
    figures = {"accuracy": found.faultless.accuracy, "samples": found.samples}
    return Result(figures | {"faults": found.to_dict()}, str(found))


def _prices(table: str) -> energy.Prices:
    if table in energy.PRICES:
        return energy.PRICES[table]
    path = as_path(table)
    if not path.is_file():
        raise FileNotFoundError(
            f"--prices must be {', '.join(energy.PRICES)}, or a JSON file; there is no file {path}"
        )
    if path.stat().st_size > _LONGEST_PRICES:
        raise ValueError(f"{path} is no table of prices: it is longer than 64 KiB")
    try:
        # From bytes, json detects UTF-16 and byte-order marks, as Windows writes them.
        return energy.Prices(**({"name": path.stem} | json.loads(path.read_bytes())))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f'{path} must hold picojoules by name, such as {{"add_32": 0.05}}: {error}'
        ) from error


def _share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 < share <= 1:
        raise argparse.ArgumentTypeError(f"must be a share in (0, 1], such as 0.8; got {text!r}")
    return share
