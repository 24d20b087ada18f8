"""Train a Lapis vision transformer or fine-tune a pretrained model, and save it as a QNN."""

import argparse
import dataclasses
import warnings
from pathlib import Path
from typing import Any

from lapis_snn import load
from lapis_snn.cli.options import (
    Result,
    add_data_arguments,
    check_output,
    positive,
    split_for,
    whole,
)
from lapis_snn.cli.own_files import is_ours
from lapis_snn.cli.seen_samples import without_training_samples
from lapis_snn.cli.starting_models import start_of
from lapis_snn.datasets import Split
from lapis_snn.datasets.folder import EmptyPartError
from lapis_snn.datasets.loading import OWN_NAMES
from lapis_snn.datasets.model_data import identities, remember_data
from lapis_snn.models.vit import SIZES
from lapis_snn.storage import container
from lapis_snn.storage.networks import save_with_notes
from lapis_snn.training import RECIPES, Recipe, evaluate, processes, train
from lapis_snn.training.evaluation import hold_out, parted, take
from lapis_snn.training.heads import Classifier, fitted_to_classes
from lapis_snn.training.identity import differences, drew_by_position, settings_of
from lapis_snn.training.recipes import OPTIMIZERS
from lapis_snn.training.stages import stage_files, train_in_stages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument
    add("--out", required=True, metavar="FILE", help="the QNN; FILE.checkpoint is kept until then")
    add("--recipe", choices=RECIPES, help="named settings (default: those of the data set)")
    add("--resume", action="store_true", help="continue from the checkpoint")
    add(
        "--from",
        dest="start",
        metavar="MODEL",
        help="fine-tune hf:NAME, timm:NAME, a folder of either, or a QNN",
    )
    add(
        "--validation",
        type=positive,
        metavar="N",
        help="score N training samples, not the test set",
    )
    add("--amp", action="store_true", help="mixed precision, in bfloat16")

    add = parser.add_argument_group("changes to the recipe").add_argument
    add("--model", choices=SIZES)
    add("--normalize", choices=("pow2", "exact"))
    add("--encoding", choices=("frames", "first-spike"), help="of event recordings")
    add("--optimizer", choices=OPTIMIZERS)
    add("--flip", action=argparse.BooleanOptionalAction)
    for name in ("window", "weight-bits", "patch", "image-size", "frames", "epochs", "batch-size"):
        add(f"--{name}", type=positive, metavar="N")
    add("--float-epochs", type=whole, metavar="N", help="of a pretrained model, before conversion")
    add("--float-samples", type=positive, metavar="N", help="the most that those epochs take")
    add("--quantized-samples", type=positive, metavar="N", help="the most after the conversion")
    add("--micro-batch-size", type=positive, metavar="N", help="accumulate gradients, N at a time")
    add("--activation-checkpointing", action=argparse.BooleanOptionalAction)
    add("--sparsity", type=float, metavar="X", help="the share of inputs that stay silent, as 0.55")
    add("--frame-ms", type=float, metavar="MS", help="train for streams, and decide this often")
    add("--input-ms", type=float, metavar="MS", help="how much of a stream the model sees at once")
    add("--memory-ms", type=float, metavar="MS", help="for how long a frame's logits count")
    for field in dataclasses.fields(Recipe):
        if field.type is float:
            add(f"--{field.name.replace('_', '-')}", type=float, metavar="X")


def run(args: argparse.Namespace) -> Result:
    out = check_output(args.out, args.start)
    *earlier, checkpoint = stage_files(out)
    if args.resume and args.data in OWN_NAMES and _drew_by_position(*earlier, checkpoint, out):
        args.layout = "every-fifth"
    model, split, recipe, origin = start_of(args)
    kept = [*earlier, checkpoint] if isinstance(model, Classifier) else [checkpoint]
    if args.validation:
        split, scored = hold_out(split, args.validation)
    else:
        # Opened now, so that a missing test set does not come to light after hours.
        scored = _test_part(model, split, args)
    if args.limit:
        split, scored = take(split, args.limit), take(scored, args.limit)
    # One message names the bad files of both parts.
    identities(split, scored)
    remember_data(model, split)
    scored = without_training_samples(model, scored, args.data)

    settings = settings_of(model, split, recipe, args.seed, args.amp, origin)
    finished = args.resume and out.exists() and not any(path.exists() for path in kept)
    if finished:
        model = _finished_model(out, settings)

    options: Any = {
        "seed": args.seed,
        "validation": scored if args.validation else None,
        "resume": args.resume,
        "origin": origin,
        "amp": args.amp,
        "workers": args.workers,
        "progress": True,
    }
    with processes.joined(args.device) as device:
        model.to(device)
        history: list[Any] = []
        if not finished:
            if isinstance(model, Classifier):
                model, history = train_in_stages(model, split, recipe, out, settings, **options)
            else:
                model = fitted_to_classes(model, split, progress=True)
                processes.share_state(model)
                history = train(model, split, recipe, checkpoint=checkpoint, **options)
            if processes.rank() == 0:
                save_with_notes(model, out, {"run": settings})
        score = evaluate(model, scored, workers=args.workers, progress=True) if scored else None
        if processes.rank() == 0:
            for path in filter(is_ours, kept):
                path.unlink()

    part = "validation" if args.validation else "test"
    figures = score._asdict() if score else {"accuracy": None, "samples": 0}
    figures |= {"split": part, "out": str(out), "history": history}
    outcome = (
        f"the run had already finished, and {out} is its model" if finished else f"saved {out}"
    )
    text = f"{score.accuracy:.2%} on {score.samples:,} {part} samples" if score else "no score"
    return Result(figures, f"{text}; {outcome}")


def _drew_by_position(*files: Path) -> bool:
    """Of the run that left the first of these files."""
    path = next(filter(is_ours, files), None)
    description = container.read(path)[0] if path else {}
    settings = description.get("settings", description.get("run"))
    return isinstance(settings, dict) and drew_by_position(settings)


def _test_part(model: Any, training: Split, args: argparse.Namespace) -> Split:
    """It is empty for a folder of very few files, which can still be trained on."""
    try:
        return split_for(model, args, train=False)
    except EmptyPartError as error:
        warnings.warn(f"the run will have no score: {error}", stacklevel=2)
        return parted(training, slice(0))[1]


def _finished_model(out: Path, settings: dict[str, Any]) -> Any:
    before = container.read(out)[0].get("run")
    changed = differences(before, settings) if before else "it holds no record of one"
    if changed:
        raise ValueError(
            f"there is no checkpoint to resume, and {out} is not the model of this run "
            f"({changed}); choose another --out, or leave out --resume to replace it"
        )
    return load(out)
