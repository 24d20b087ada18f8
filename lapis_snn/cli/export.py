"""Export a network to Lava or NIR, or as test vectors; --verify proves it in Lava's simulator."""

import argparse
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lapis_snn import load
from lapis_snn.cli.options import Result, add_data_arguments, check_output, held_out_split
from lapis_snn.common.batches import Batches, concatenated, count_samples, inputs_of, take_samples
from lapis_snn.common.files import as_path
from lapis_snn.converters import export_lava, export_nir, export_vectors, loihi_fit
from lapis_snn.converters.freeze import as_frozen
from lapis_snn.training.evaluation import batches

SAMPLES_TO_VERIFY = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a saved model, or the .pt state_dict of LAPLEX blocks"
    )
    parser.add_argument("--to", required=True, choices=("lava", "nir", "vectors"))
    parser.add_argument("--out", required=True, metavar="FILE", help="where to write the export")
    parser.add_argument("--hex", metavar="FOLDER", help="also write the vectors for $readmemh")
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--dry-run", action="store_true", help="only report how it fits Loihi")
    choice.add_argument(
        "--verify",
        action="store_true",
        help=f"compare the simulator with the model, on {SAMPLES_TO_VERIFY} digits unless told",
    )
    parser.add_argument(
        "--inputs", metavar="FILE", help="a .npy batch, or a .npz of several inputs"
    )
    add_data_arguments(parser, required=False)


def run(args: argparse.Namespace) -> Result:
    out = check_output(args.out, args.model, args.inputs)
    has_data = args.data or args.root or args.limit or args.inputs
    if has_data and not (args.verify or args.dry_run or args.to == "vectors"):
        raise ValueError(
            "--data, --root, --limit and --inputs say what to run on; add --verify or --dry-run"
        )
    if args.to != "lava" and (args.verify or args.dry_run):
        raise ValueError("--verify and --dry-run concern Lava and Loihi, so they need --to lava")
    if args.hex and args.to != "vectors":
        raise ValueError("--hex is a form of test vectors, so it needs --to vectors")
    model = _open(args.model)
    if args.to == "nir":
        nodes = len(export_nir(model, out).nodes)
        return Result({"out": str(out), "nodes": nodes}, f"saved {out}, a graph of {nodes} nodes")
    if args.to == "vectors":
        if isinstance(model, dict):
            raise ValueError("test vectors are of one-spike networks; export blocks --to lava")
        x = concatenated(list(inputs_of(_samples(model, args))))
        export_vectors(model, x, out, hex_folder=args.hex)
        samples = count_samples(x)
        saved = f"saved {out}{f' and {args.hex}' * bool(args.hex)}, of {samples:,} samples"
        return Result({"out": str(out), "samples": samples}, saved)
    if args.dry_run:
        report = loihi_fit(model, _samples(model, args) if has_data else None)
        return Result({"out": None} | report.to_dict(), str(report), failed=not report.fits)
    report = export_lava(model, out, verify_on=_samples(model, args) if args.verify else None)
    return Result({"out": str(out)} | report.to_dict(), f"{report}\nsaved {out}")


def _open(name: str) -> Any:
    path = as_path(name)
    # torch.save writes a zip archive, and our own files never are one.
    if not zipfile.is_zipfile(path):
        return as_frozen(load(name))
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        state = None
    if not isinstance(state, dict):
        raise ValueError(
            f"{path} is not a checkpoint of tensors alone; "
            "write one with torch.save(net.state_dict(), path)"
        )
    return state


def _samples(model: Any, args: argparse.Namespace) -> Batches:
    if args.inputs and (args.data or args.root):
        raise ValueError("--inputs and --data both say what to run on; give one of them")
    if args.inputs:
        return [take_samples(_read_batch(as_path(args.inputs)), slice(args.limit))]
    if isinstance(model, dict):
        raise ValueError(
            "a checkpoint does not say how its data becomes spikes; "
            "save a batch [N, C, T] with numpy.save, and name it with --inputs"
        )
    args.data, args.limit = args.data or "digits", args.limit or SAMPLES_TO_VERIFY
    return batches(held_out_split(model, args), workers=args.workers)


def _read_batch(path: Path) -> Any:
    def floats(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.atleast_1d(array.astype(np.float32)))

    try:
        with path.open("rb") as file:
            found = np.load(file)
            if isinstance(found, np.ndarray):
                return floats(found)
            return {key: floats(found[key]) for key in found}
    except (ValueError, AttributeError, EOFError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} is not an array of numbers; write one with numpy.save") from error
