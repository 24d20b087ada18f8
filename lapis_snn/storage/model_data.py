"""A model's preprocessing and training samples, as a file holds them."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from lapis_snn.datasets.events.event_preprocessing import EventPreprocessing
from lapis_snn.datasets.model_data import (
    AnyPreprocessing,
    TrainingSamples,
    check_preprocessing,
    preprocessing_of,
)
from lapis_snn.datasets.preprocessing import Preprocessing
from lapis_snn.graph import Encode
from lapis_snn.nn import InputQuantizer
from lapis_snn.storage.layers import with_tuples

_PREPROCESSINGS = {"preprocessing": Preprocessing, "event_preprocessing": EventPreprocessing}
_DIGESTS = "trained_on.digests"


def describe_data(
    model: Any, preprocessing: AnyPreprocessing | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Keys for the description, and tensors to store beside the weights."""
    if preprocessing is not None:
        entry = next((x for x in model.modules() if isinstance(x, Encode | InputQuantizer)), None)
        check_preprocessing(preprocessing, entry.shape if entry else ())
    preprocessing, samples = preprocessing or preprocessing_of(model), model.trained_on
    description: dict[str, Any] = {
        key: dataclasses.asdict(preprocessing)  # type: ignore[arg-type]
        for key, kind in _PREPROCESSINGS.items()
        if isinstance(preprocessing, kind)
    }
    description["trained_on"] = samples and {"by_position": samples.by_position}
    if samples is None or not samples.digests:
        return description, {}
    return description, {_DIGESTS: torch.tensor(sorted(samples.digests), dtype=torch.int64)}


def take_data(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The model's attributes by name. Their tensors are taken out of ``tensors``."""
    attributes: dict[str, Any] = {"preprocessing": None, "trained_on": None}
    for key, kind in _PREPROCESSINGS.items():
        if key in description:
            attributes["preprocessing"] = kind(**with_tuples(description[key]))
    # Formats 1 and 2 lack the key.
    if record := description.get("trained_on", {"by_position": True}):
        digests = frozenset(tensors.pop(_DIGESTS).tolist() if _DIGESTS in tensors else ())
        attributes["trained_on"] = TrainingSamples(digests, bool(record["by_position"]))
    return attributes
