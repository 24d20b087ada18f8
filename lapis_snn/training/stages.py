"""From a pretrained model to a trained QNN: a head, float training, conversion, training again."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any

from lapis_snn.converters import quantize
from lapis_snn.converters.passes.report_loss import unreported
from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets import Split
from lapis_snn.hosts.running import device_of
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.storage import container, load
from lapis_snn.storage.networks import save_with_notes
from lapis_snn.training import processes
from lapis_snn.training.evaluation import batches, evaluate, hold_out, leave, take
from lapis_snn.training.heads import Classifier, features_of, fit_head
from lapis_snn.training.identity import differences
from lapis_snn.training.loop import train
from lapis_snn.training.recipes import Recipe

logger = logging.getLogger(__name__)

_MOST_CALIBRATING = 512
_OF_LATER_STAGES = (
    *("window", "weight_bits", "normalize", "quantized_samples"),
    *("distillation", "sparsity", "spike_penalty", "drop", "jitter"),
)


def stage_files(out: Path) -> list[Path]:
    """What the float stage, the conversion and the last stage keep until the model is saved."""
    return [out.with_name(f"{out.name}.{x}") for x in ("float", "converted", "checkpoint")]


def train_in_stages(
    model: Classifier,
    split: Split,
    recipe: Recipe,
    out: Path,
    settings: dict[str, Any],
    **options: Any,
) -> tuple[QuantizedNetwork, list[dict[str, Any]]]:
    """The trained QNN, and the history of both trainings. ``model`` becomes its teacher.

    Args:
        out: Beside which the stages keep their files.
        settings: Of the whole run, by which a resumed one knows its conversion.
        options: Those of `train`.
    """
    in_float, converted, checkpoint = files = stage_files(out)
    if not options["resume"] and (left := [path for path in files if path.exists()]):
        raise ValueError(f"{left[0]} holds an earlier run; resume it (--resume), or delete it")
    qnn = _earlier_conversion(converted, settings) if converted.exists() else None
    if not (recipe.float_epochs and in_float.exists()):
        began = time.perf_counter()
        fit_head(model.head, *features_of(model.backbone, split, options["progress"]))
        _report("a new head", model, options["validation"], began)

    history: list[dict[str, Any]] = []
    if recipe.float_epochs:
        _say("training in float")
        part = take(split, recipe.float_samples or len(split))
        records = train(model, part, _in_float(recipe), checkpoint=in_float, **options)
        history += [{"stage": "float"} | record for record in records]
        model.zero_grad()
    if qnn is None:
        began = time.perf_counter()
        qnn = _convert(model, split, recipe)
        if processes.rank() == 0:
            save_with_notes(qnn, converted, {"run": settings})
        _report("converted", qnn, options["validation"], began)

    _say("quantisation-aware training")
    qnn.to(device_of(model))
    part = _after_conversion(split, recipe)
    records = train(qnn, part, recipe, checkpoint=checkpoint, teacher=model, **options)
    return qnn, history + [{"stage": "quantized"} | record for record in records]


def _in_float(recipe: Recipe) -> Recipe:
    """It holds nothing of the later stages, so one float stage can serve several windows."""
    return dataclasses.replace(
        recipe,
        **{name: getattr(Recipe, name) for name in _OF_LATER_STAGES},
        epochs=recipe.float_epochs,
        optimizer="adamw",
        learning_rate=recipe.float_learning_rate,
    )


def _after_conversion(split: Split, recipe: Recipe) -> Split:
    """Samples that the float stage has not seen, if there are enough."""
    count = recipe.quantized_samples or len(split)
    if recipe.float_samples and recipe.float_samples + count <= len(split):
        split = leave(split, recipe.float_samples)
    return hold_out(split, count)[1] if count < len(split) else split


def _convert(model: Classifier, split: Split, recipe: Recipe) -> QuantizedNetwork:
    samples = batches(split, spread(len(split), _MOST_CALIBRATING).tolist())
    # Its advice is to fine-tune, which comes next.
    with unreported():
        settings: Any = {"input_window": None, "normalize": recipe.normalize}
        qnn = quantize(model, samples, recipe.window, recipe.weight_bits, **settings)
    processes.share_state(qnn)
    return qnn


def _earlier_conversion(path: Path, settings: dict[str, Any]) -> QuantizedNetwork:
    before = container.read(path)[0].get("run")
    if changed := differences(before, settings) if before else "it holds no record of one":
        raise ValueError(
            f"{path} is of another run ({changed}); "
            "repeat its data and settings, or delete it to start again"
        )
    return load(path)


def _report(stage: str, model: Any, validation: Split | None, began: float) -> None:
    figures = f"seconds {time.perf_counter() - began:.4g}"
    if validation is not None:
        figures = f"validation accuracy {evaluate(model, validation).accuracy:.4g}, {figures}"
    _say(f"{stage}: {figures}")


def _say(line: str) -> None:
    if processes.rank() == 0:
        logger.info("%s", line)
