"""Heads that let Uncert score the tokens of any block."""

from typing import Any

import torch
from torch import Tensor, nn

from lapis_snn.common.batches import Batches
from lapis_snn.hosts.running import Predict, evaluating, filled_batches, run_window
from lapis_snn.measure.accuracy import logits_of
from lapis_snn.nn.uncert.heads import TokenHead
from lapis_snn.uncert.apply import apply_uncert
from lapis_snn.uncert.arguments import Blocks

# How much a token's own error counts beside that of its sample's mean token.
_OF_EACH_TOKEN = 0.1
# As a share of a channel's mean variance.
_RIDGE = 1e-3


def fit_heads(
    model: nn.Module,
    batches: Batches,
    blocks: Blocks = "all",
    *,
    predict: Predict | None = None,
    **options: Any,
) -> dict[str, TokenHead]:
    """Fit a linear head to the input of each block, so that it gives the model's own logits.

    It is a ridge regression from the mean of a sample's tokens, with a penalty on how far the
    single tokens' logits stray. No label is needed, and the model is left as it is.

    Args:
        model: Any model that `apply_uncert` takes.
        batches: An iterable of inputs, or of ``(inputs, labels)``. It is read once.
        blocks: As in `apply_uncert`.
        predict: ``predict(model, inputs)`` gives the logits, if ``model(inputs)`` does not.
        **options: ``layout`` and ``example``, as in `apply_uncert`.

    Returns:
        Each block's head by its name, for ``apply_uncert(model, head=...)``. The heads of one form
        of a one-spike network serve the other two.

    >>> from lapis_snn.models import lapis_vit
    >>> model = lapis_vit("tiny", image_size=8, channels=1, classes=10)
    >>> list(fit_heads(model, [torch.rand(32, 1, 8, 8)]))
    ['blocks.0', 'blocks.1']
    """
    with apply_uncert(model, 1, score="random", blocks=blocks, **options) as handle:
        sums, logits = {name: _Sums() for name in handle.blocks}, []
        with handle._watching(lambda name, x: sums[name].add(x)), evaluating(model):
            for inputs in filled_batches(batches):
                logits.append(logits_of(run_window(model, inputs, predict)))
    targets = torch.cat(logits).double()
    if not targets.isfinite().all():
        raise ValueError("the model gave NaN or infinity on these batches; look at their values")
    return {name: each.fit(targets) for name, each in sums.items()}


class _Sums:
    """What the regression needs of one block's tokens."""

    def __init__(self) -> None:
        self.means: list[Tensor] = []
        self.scatter: Any = 0
        self.device = torch.device("cpu")

    def add(self, tokens: Tensor) -> None:
        tokens, self.device = tokens.float(), tokens.device
        strays = (tokens - tokens.mean(1, keepdim=True)).flatten(0, 1)
        self.means.append(tokens.mean(1).cpu().double())
        self.scatter += (strays.T @ strays).cpu().double() / tokens.shape[1]

    def fit(self, targets: Tensor) -> TokenHead:
        means = torch.cat(self.means)
        if len(means) != len(targets):
            raise ValueError("the model must give one row of logits a sample; pass predict=")
        x, y = means - means.mean(0), targets - targets.mean(0)
        gram = x.T @ x + _OF_EACH_TOKEN * self.scatter
        gram.diagonal().add_(_RIDGE * gram.diagonal().mean().clamp(min=1e-12))
        weight = torch.linalg.solve(gram, x.T @ y).T
        return TokenHead(weight, targets.mean(0) - weight @ means.mean(0)).to(self.device)
