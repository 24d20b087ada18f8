"""Float synapses become quantised ones, fitted to the codes that they will really get."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lapis_snn.converters.passes.importance import of_samples
from lapis_snn.converters.passes.sample import spread
from lapis_snn.graph.sliding import windows
from lapis_snn.nn import QuantizedConv1d, QuantizedConv2d, QuantizedConv3d, QuantizedLinear
from lapis_snn.nn.synapses import clips_weights, largest_weight, under_each_weight, weight_spacing

_COLUMNS_AT_ONCE = 128
_VALUES_AT_ONCE = 2**22
_MOST_ROWS = 2**15
_DAMPING = 0.01


class Examples(NamedTuple):
    """What a layer of synapses meets for the calibration samples.

    Attributes:
        inputs: What the quantised layers before it give.
        targets: What it gives in the float network. None asks only for what the float layer
            makes of ``inputs``.
        scales: Of the codes in each input channel.
        places: How much each token or pixel of its output counts.
    """

    inputs: Tensor
    targets: Tensor | None
    scales: Tensor
    places: Tensor


def quantized_twin(layer: nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d, bits: int) -> Any:
    """A quantised layer of the same shape, whose tensors `round_into` must still fill."""
    settings: Any = {"weight_bits": bits, "scaled_input": True, "device": "meta"}
    if isinstance(layer, nn.Linear):
        return QuantizedLinear(layer.in_features, layer.out_features, **settings)
    conv = (QuantizedConv1d, QuantizedConv2d, QuantizedConv3d)[len(layer.kernel_size) - 1]
    names = "in_channels out_channels kernel_size stride padding dilation groups"
    return conv(*(getattr(layer, name) for name in names.split()), **settings)


def round_into(rounded: Any, layer: Any, seen: Examples) -> None:
    """Give ``rounded`` the weights and bias that bring it nearest to the targets."""
    rounded.input_gains = seen.scales / seen.scales.median()
    weight, bits = layer.weight.detach(), rounded.weight_bits
    counts = of_samples(seen.inputs if seen.targets is None else seen.targets)

    def mean(x: Tensor) -> Tensor:
        return torch.tensordot(counts / counts.sum(), x, 1)[None]

    means = [mean(seen.inputs)]
    means.append(layer(means[0]) if seen.targets is None else mean(seen.targets))
    # At 8 bits there is little to gain, and a clipped grid would move with the result.
    compensates = bits < 8 and not clips_weights(bits)
    is_dense = getattr(layer, "groups", 1) == 1
    if is_dense and len(counts) > 1 and (compensates or seen.targets is not None):
        gains = under_each_weight(rounded.input_gains, layer).expand_as(weight)[0].flatten()
        rows = _fitted(
            layer, _Rows(layer, seen, gains, counts, means), bits if compensates else None
        )
        weight = (rows / gains).contiguous().view(weight.shape)
    rounded.weight, rounded.bias = nn.Parameter(weight), None
    missing = means[1] - rounded(means[0])
    channels = -1 if isinstance(layer, nn.Linear) else 1
    rounded.bias = nn.Parameter(missing.movedim(channels, 0).flatten(1).mean(1))


def _fitted(layer: Any, rows: "_Rows", bits: int | None) -> Tensor:
    """The worth ``[outputs, inputs]`` of each code, refitted to any targets, and then rounded."""
    weight, refits = layer.weight.flatten(1) * rows.gains, rows.seen.targets is not None
    held_out = torch.zeros(len(rows.counts), dtype=torch.bool)
    held_out[spread(len(held_out), max(1, len(held_out) // 4))] = refits
    covariance, cross = weight.new_zeros(2 * weight.shape[1:]), torch.zeros_like(weight)
    count, wanted = 0, weight.new_zeros(len(weight))
    for codes, targets in rows.of(~held_out):
        covariance.addmm_(codes.T, codes)
        count += len(codes)
        if refits:
            wanted += targets.square().sum(0)
            cross.addmm_(targets.addmm_(codes, weight.T, alpha=-1).T, codes)
    variances = covariance.diagonal()
    if not (variances.mean() > 0 and cross.isfinite().all() and covariance.isfinite().all()):
        return weight

    # Few rows show correlations that are not there.
    ridge = min(1.0, len(variances) / count) / 2 * variances + _DAMPING * variances.median()
    # The columns with the least variance are rounded last, and come first in this factor.
    order = variances.argsort(stable=True)
    damped = covariance[order][:, order]
    damped.diagonal().add_(ridge[order] + variances.mean() / 1e4)
    lower = torch.linalg.cholesky(damped.div_(variances.mean()))
    if refits:
        change = torch.cholesky_solve(cross.T[order] / variances.mean(), lower)[order.argsort()].T
        weight = _moved(weight, change * (weight != 0), rows.of(held_out))
        # A regression shrinks what it is unsure of, and many layers in a row would lose the signal.
        found = (weight @ covariance * weight).sum(1)
        weight = weight * (wanted / found).sqrt().nan_to_num(1, 1).clamp(0.5, 2)[:, None]
    if bits is None:
        return weight
    order = order.flip(0)
    return _compensated(weight[:, order], lower.flip(0, 1), bits)[:, order.argsort()]


def _moved(weight: Tensor, change: Tensor, unseen: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    """Add the share of a ridge regression's ``change`` that is best on rows that it has not seen.

    With codes X and the targets' residual R, the change is ``R^T X (X^T X + ridge)^-1``.
    """
    helps = size = weight.new_zeros(())
    for codes, targets in unseen:
        moved = codes @ change.T
        helps = helps + (moved * targets.addmm_(codes, weight.T, alpha=-1)).sum()
        size = size + moved.square().sum()
    return weight + (helps / size).nan_to_num(0).clamp(0, 1) * change


class _Rows:
    """For some places of each sample, the centred codes under the weights, and the targets."""

    def __init__(
        self, layer: Any, seen: Examples, gains: Tensor, counts: Tensor, means: list[Tensor]
    ) -> None:
        self.layer, self.seen, self.gains, self.counts = layer, seen, gains, counts
        self.places = spread(len(seen.places), max(1, _MOST_ROWS // len(counts))).to(gains.device)
        self.sides = means[1].shape[2:]
        self.means = self._codes(means[0]).mean((0, 1)), self._targets(means[1]).mean((0, 1))

    def of(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Those of the chosen samples, in pieces, each row weighed by how much it counts."""
        inputs, targets, _, places = self.seen
        widest = max(len(self.places) * len(self.gains), inputs[0].numel())
        for samples in chosen.nonzero()[:, 0].split(max(1, _VALUES_AT_ONCE // widest)):
            weights = (self.counts[samples, None] * places[self.places]).sqrt()[..., None]
            codes = self._codes(inputs[samples]).sub_(self.means[0]).mul_(weights)
            wanted = weights if targets is None else self._targets(targets[samples]) - self.means[1]
            yield codes.flatten(0, 1), (wanted * weights).flatten(0, 1)

    def _codes(self, inputs: Tensor) -> Tensor:
        layer = self.layer
        if isinstance(layer, nn.Linear):
            return self._targets(inputs) / self.gains
        padded = nn.functional.pad(inputs, layer._reversed_padding_repeated_twice)
        fields = windows(padded, layer.kernel_size, layer.stride, layer.dilation)
        at: Any = (slice(None), *torch.unravel_index(self.places, self.sides))
        return fields.movedim(1, inputs.dim() - 1)[at].flatten(2) / self.gains

    def _targets(self, x: Tensor) -> Tensor:
        x = x if isinstance(self.layer, nn.Linear) else x.movedim(1, -1)
        return x.reshape(len(x), -1, x.shape[-1])[:, self.places]


def _compensated(weight: Tensor, root: Tensor, bits: int) -> Tensor:
    """Round a column at a time, and let the later ones make up for it (GPTQ, Frantar et al. 2023).

    ``root`` is upper triangular, and ``root root^T`` is the inputs' covariance. With U its inverse,
    column i's error e moves column j by ``-e * U[i, j] / U[i, i]``. Zeros stay, and so does the
    largest weight of a row, which sets its grid.
    """
    count = len(root)
    identity = torch.eye(count, device=weight.device)
    shares = torch.linalg.solve_triangular(root, identity, upper=True)
    shares = (shares / shares.diagonal()[:, None]).contiguous()

    largest, spacing = largest_weight(bits), weight_spacing(weight, bits)
    columns = (weight / spacing).T.contiguous()
    stays = (columns == 0) | (columns.abs() == columns.abs().amax(0))
    lowest, highest = (columns.round().where(stays, sign * largest) for sign in (-1, 1))
    for start in range(0, count, _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, count)
        errors = torch.empty_like(columns[start:stop])
        for at in range(start, stop):
            done = at - start
            column = columns[at].addmv(errors[:done].T, shares[start:at, at], alpha=-1)
            torch.clamp(column.round(), lowest[at], highest[at], out=columns[at])
            torch.sub(column, columns[at], out=errors[done])
        columns[stop:].addmm_(shares[start:stop, stop:].T, errors, alpha=-1)
    return columns.T * spacing
