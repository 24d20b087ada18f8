"""Relative squared errors of a network's results and of its features."""

from torch import Tensor, nn


def result_error(found: Tensor, wanted: Tensor) -> Tensor:
    size = wanted.float().square().mean().clamp(min=1e-12)
    return nn.functional.mse_loss(found.float(), wanted.float()) / size


def feature_error(found: Tensor, wanted: Tensor) -> Tensor:
    """Each token is measured by its own size, since a few can be a thousand times the rest."""
    found, wanted = (x.float().flatten(2 if x.dim() == 3 else 1) for x in (found, wanted))
    sizes = wanted.square().mean(-1)
    floor = (sizes.median() / 10).clamp(min=1e-12)
    return ((found - wanted).square().mean(-1) / sizes.maximum(floor)).mean()
