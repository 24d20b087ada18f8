"""Keeping a model's training samples out of its score."""

import logging
from typing import Any

import torch

from lapis_snn.common.text import printable
from lapis_snn.datasets import Split
from lapis_snn.datasets.loading import OWN_NAMES
from lapis_snn.datasets.model_data import identities
from lapis_snn.training.evaluation import parted

logger = logging.getLogger(__name__)


def without_training_samples(model: Any, split: Split, data: str) -> Split:
    """Leave them and their copies out of a user's own data, and report them in a published set.

    Every file is read, so this also names all the bad ones before any long work.
    """
    found = identities(split)
    known = model.trained_on.digests if model.trained_on else frozenset()
    seen = [index for index, each in enumerate(found) if not known.isdisjoint(each.digests)]
    if not seen:
        return split
    paths = [printable(found[index].path) for index in seen[:3] if found[index].path]
    examples = f" (such as {', '.join(paths)})" * bool(paths)
    if len(seen) == len(split):
        raise ValueError(
            f"the model was trained on all {len(split):,} samples to be scored, or on copies of "
            f"them{examples}; name data that it has not seen, or score these in Python"
        )
    # A published test set must stay whole, for a score that compares with others'.
    outcome = "are left out of the score" if data in OWN_NAMES else "flatter the score"
    logger.warning(
        "warning: %s of the %s samples to be scored are training samples of the model, or copies "
        "of them%s; they %s",
        *(f"{len(seen):,}", f"{len(split):,}", examples, outcome),
    )
    return parted(split, torch.tensor(seen))[0] if data in OWN_NAMES else split
