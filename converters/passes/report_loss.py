"""What `quantize` says about its result: how near it is to the model, and what would help."""

import logging
import statistics
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lapis_snn.common.batches import Inputs, count_samples, split_samples, take_samples
from lapis_snn.common.text import printable
from lapis_snn.converters.compare import Form, compare_forms
from lapis_snn.converters.float_layers import unlike_its_trace
from lapis_snn.converters.passes.sample import spread
from lapis_snn.functional.coding import MAX_WINDOW
from lapis_snn.nn import InputQuantizer, Quantizer
from lapis_snn.nn.converted_attention import DistanceAttention
from lapis_snn.nn.network import QuantizedNetwork
from lapis_snn.nn.staircase import Staircase

logger = logging.getLogger(__name__)

_VALUES_CHECKED, _FEWEST_CHECKED = 2**22, 16


def report_loss(
    model: nn.Module, traced: QuantizedNetwork, qnn: QuantizedNetwork, samples: Inputs, widest: int
) -> None:
    """Compare the QNN with the model itself on some samples. Warn if it is far, and else log."""
    count = max(_FEWEST_CHECKED, _VALUES_CHECKED // widest)
    checked = take_samples(samples, spread(count_samples(samples), count))
    reference, pieces = Form(model, checked, traced), split_samples(checked, max(1, count // 8))
    found = compare_forms(reference, Form(qnn, checked), pieces)
    if reference.departed:
        raise unlike_its_trace(model)

    worst, settings = found.worst_layers[:3], better_settings(qnn)
    if short := [name for name in worst if _is_short(qnn[name]) and name not in _inputs(qnn)]:
        settings["layer_windows"] = dict.fromkeys(short, MAX_WINDOW)
    tries = either([*(f"{key}={value!r}" for key, value in settings.items()), "distill"])
    where = f" Most is lost in {', '.join(map(printable, worst))}." * bool(worst)
    text = f"{found.summary}{where} Try {tries}; compare(model, qnn, batches) shows every layer."
    if found.lost_much:
        warnings.warn(f"quantize lost much: {text}", stacklevel=3)
    else:
        # Python shows no lower level unless it is asked to.
        logger.warning("quantize, on its calibration samples: %s", text)


def better_settings(qnn: QuantizedNetwork) -> dict[str, Any]:
    """The arguments of `quantize` that would bring a QNN nearer to its model."""
    settings: dict[str, Any] = {}
    inputs, modules = [qnn[name] for name in _inputs(qnn)], list(qnn.modules())
    if any(isinstance(x, InputQuantizer) and _is_short(x) for x in inputs):
        settings["input_window"] = MAX_WINDOW
    if any(hasattr(x, "dead_zone") for x in modules):
        settings["sparsity"] = 0
    if any(isinstance(x, DistanceAttention) for x in modules):
        settings["attention"] = "dot"
    inner = [x for x in qnn.steps if isinstance(x, Quantizer) and x not in inputs]
    if windows := [x.window for x in inner if _is_short(x)]:
        settings["window"] = min(MAX_WINDOW, 2 * statistics.median_low(windows) + 1)
    if any(getattr(x, "weight_bits", 8) < 8 for x in modules):
        settings["weight_bits"] = 8
    return settings


def either(options: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))


@contextmanager
def unreported() -> Iterator[None]:
    """For a caller that measures the loss itself, on samples that calibration has not seen."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "quantize lost much")
            yield
    finally:
        logger.setLevel(level)


def _inputs(qnn: QuantizedNetwork) -> list[str]:
    return [name for name in qnn.signature.inputs.values() if name]


def _is_short(layer: nn.Module) -> bool:
    """Whether it is a layer of neurons that a longer window would give more levels."""
    if isinstance(layer, Staircase):
        return False
    return isinstance(layer, Quantizer) and layer.coding.top < MAX_WINDOW - 1
