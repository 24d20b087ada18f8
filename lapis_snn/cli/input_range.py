"""Refusing data on another scale than a model was made for, on which any score would be wrong."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.converters.passes.sample import spread
from lapis_snn.datasets import EventPreprocessing, Preprocessing, Split
from lapis_snn.datasets.model_data import is_for_streams
from lapis_snn.graph import Encode
from lapis_snn.hosts.running import device_of
from lapis_snn.nn import InputQuantizer

_SAMPLES_CHECKED, _FEWEST_TO_FILL = 64, 16
_FAR = 1e30
# Of the model's range: the share that pixels must be able to reach, and that a set must fill.
_LEAST_REACHABLE, _LEAST_FILLED = 2 / 3, 1 / 8
# Of the values other than 0, the share that may lie beyond the range by over half its width.
_MOST_FAR_OUT = 0.25
_EXAMPLES = (
    "for pixels in 0..255 that is Preprocessing(shape, mean=(0,), std=(1 / 255,)), and for "
    "(x - m) / s it is mean=(m,), std=(s,)"
)


def input_layer(model: nn.Module) -> Encode | InputQuantizer:
    layer = next((x for x in model.modules() if isinstance(x, Encode | InputQuantizer)), None)
    if layer is None:
        raise ValueError("the model takes neither images nor events; run it in Python")
    return layer


def check_split(model: nn.Module, split: Split) -> None:
    """`check_samples` on some of a split's, spread over all of it."""
    chosen = spread(len(split), _SAMPLES_CHECKED).tolist()
    check_samples(model, torch.stack([split[index][0] for index in chosen]), split.kind)


def check_samples(model: Any, x: Tensor, kind: str) -> None:
    """Refuse ``"images"`` or ``"events"`` that plainly overflow the input, or do not fill it."""
    low, high, scale = _input_range(model)
    values, width = x[x != 0], high - low
    far_out = (values < low - width / 2) | (values > high + width / 2)
    overflows = far_out.sum() > _MOST_FAR_OUT * len(values)
    if not overflows and not _leaves_range_empty(model, x, kind, low, high, scale):
        return
    if is_for_streams(model):
        advice = "these recordings have many more events a second than its own; fine-tune it"
    elif isinstance(model.preprocessing, EventPreprocessing):
        advice = "cut the recordings to the length of those that it was trained on, or fine-tune it"
    elif kind == "events":
        advice = "let the model scale the counts in its first layer before quantize"
    else:
        advice = f"pass its scaling to quantize or save as preprocessing=; {_EXAMPLES}"
    raise ValueError(
        f"the model was made for inputs in {low:.3g}..{high:.3g}, but gets "
        f"{'pixels' if kind == 'images' else 'counts of events'} in {x.min():.3g}..{x.max():.3g}, "
        f"so its answers would be wrong; {advice}"
    )


def _leaves_range_empty(
    model: Any, x: Tensor, kind: str, low: float, high: float, scale: float
) -> bool:
    preprocessing, width = model.preprocessing, high - low
    if isinstance(preprocessing, EventPreprocessing):
        return False
    # Whole numbers get a scale of 1 however few they are, so the range does not tell their own.
    if math.isclose(scale, 1, rel_tol=1e-3) and low > -0.3 * high:
        black_and_white = model.trained_on is not None and bool((x == x.round()).all())
        return not (preprocessing or kind == "events" or black_and_white)
    if len(x) >= _FEWEST_TO_FILL and x.max() - x.min() < _LEAST_FILLED * width:
        return True
    least, most = 0.0, 1.0 if kind == "images" else math.inf
    if isinstance(preprocessing, Preprocessing):
        ends = preprocessing.normalize(torch.stack([torch.zeros_like(x[0]), torch.ones_like(x[0])]))
        least, most = ends.min().item(), ends.max().item()
        # Signed codes lie evenly around the usual value. If that is black, half are never used.
        width /= 2 if input_layer(model).signed else 1
    return min(high, most) - max(low, least) < _LEAST_REACHABLE * width


@torch.no_grad()
def _input_range(model: nn.Module) -> tuple[float, float, float]:
    """The least and the largest input that have a code of their own, and the widest scale."""
    layer = input_layer(model)
    far = torch.tensor([-_FAR, _FAR], device=device_of(model))
    far = far.view(2, *[1] * len(layer.shape)).expand(2, *layer.shape)
    if isinstance(layer, InputQuantizer):
        ends, scale = layer(far), layer.grid[0]
    else:
        scale = far.new_tensor(layer.step)
        ends = (layer.on_codes(far) - far.new_tensor(layer.zero_point)) * scale
    return ends.min().item(), ends.max().item(), scale.max().item()
