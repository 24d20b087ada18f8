"""Making a QNN sparse: each channel's dead zone, by what its silence costs and saves."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lapis_snn.common.batches import Inputs, count_samples, split_samples, take_samples
from lapis_snn.converters.float_layers import shapes_of
from lapis_snn.converters.passes.correct_biases import correct_biases
from lapis_snn.converters.passes.count_silence import Traffic
from lapis_snn.converters.passes.importance import squared_gradients
from lapis_snn.converters.passes.sample import spread
from lapis_snn.functional.coding import MAX_SIGNED_WINDOW
from lapis_snn.hosts.running import evaluating
from lapis_snn.nn import Quantizer
from lapis_snn.nn.network import Layer, Network, QuantizedNetwork

# Samples are kept, and their gradients taken, by how many values they give in the widest layer.
_VALUES_KEPT, _VALUES_AT_ONCE, _FEWEST_KEPT = 2**24, 2**20, 4
# A leading token is spared if the results answer to it this much more than to the median token.
_SPARED_FROM, _MOST_SPARED = 4, 8
_ROUNDS, _NEAR_ENOUGH = 4, 0.006
_ODD_FROM = 4


def check_sparsity(sparsity: object) -> None:
    is_number = isinstance(sparsity, Real) and not isinstance(sparsity, bool)
    if sparsity is not None and not (is_number and 0 <= sparsity < 1):  # type: ignore[operator]
        raise ValueError(
            "sparsity is the share of multiply-accumulates whose input stays silent, from 0 to "
            f"below 1 (55% is 0.55); got {sparsity!r}"
        )


class DeadZones:
    """Sets a QNN's dead zones, in place, as often as it is asked.

    A code of size z stands ``z * scale`` from its channel's centre. If it falls silent, the
    results' squared error grows by about ``H * (z * scale)^2``, where H is the channel's mean
    squared gradient, and the channel's fan-out of additions is saved. Their ratio is that code's
    price. The cheapest codes of the whole network fall silent first.

    Args:
        qnn: It is measured with all its tokens, whatever token reduction is on it.
        samples: One batch, of which an even spread is kept.
    """

    def __init__(self, qnn: Network[Layer], samples: Inputs) -> None:
        self.qnn = qnn = QuantizedNetwork(qnn.own_layers, signature=qnn.signature)
        with evaluating(qnn):
            self._shapes = shapes_of(qnn, take_samples(samples, slice(3)))
            widest = max(map(math.prod, self._shapes.values()))
            kept = spread(count_samples(samples), max(_FEWEST_KEPT, _VALUES_KEPT // widest))
            self.samples = take_samples(samples, kept)
            pieces = split_samples(self.samples, max(1, _VALUES_AT_ONCE // widest))
            fan_outs = Traffic(qnn, take_samples(pieces[0], slice(3)), with_fan_outs=True).fan_outs
            each_piece = squared_gradients(qnn, pieces if fan_outs else [], fan_outs)
            gradients = [{name: x[0].float() for name, x in piece.items()} for piece in each_piece]
        self._layers: dict[str, Any] = {name: qnn[name] for name in fan_outs}
        self._macs, self._harms = {}, {}
        for name, layer in self._layers.items():
            squares = torch.stack([piece.pop(name) for piece in gradients])
            spared, channels = _tokens_to_spare(layer, squares), layer.channels or ()
            had_none = layer.spared_tokens is None
            layer.set_dead_zone(torch.zeros(channels) if had_none else layer.dead_zone, spared)
            self._macs[name] = fan_outs[name][spared:].sum_to_size(channels).flatten()
            self._harms[name] = _usual_sum(squares[:, spared:]).sum_to_size(channels).flatten()

    def sparsity(self) -> float:
        """What the QNN has now, on the samples."""
        with evaluating(self.qnn):
            return Traffic(self.qnn, self.samples).sparsity

    def check_within_reach(self, sparsity: float) -> None:
        """Refuse what even the widest dead zones would not give. The QNN stays as it is."""
        before = {name: layer.dead_zone for name, layer in self._layers.items()}
        self._set({name: x * 0 + self._layers[name].window - 1 for name, x in before.items()})
        reached = self.sparsity()
        self._set(before)
        if reached < sparsity:
            raise ValueError(_out_of_reach(sparsity, reached))

    def approach(self, sparsity: float) -> None:
        """Set the dead zones for about ``sparsity``, and correct the biases for what they lose."""
        with evaluating(self.qnn):
            traffic = Traffic(self.qnn, self.samples)
            self._change(self._zones_for(sparsity - traffic.sparsity, traffic), traffic)

    def reach(self, sparsity: float) -> None:
        """The same for at least ``sparsity``, or else a ValueError.

        Silence in one layer changes the values of the next, so it measures and aims again.
        """
        with evaluating(self.qnn):
            for attempt in range(2 * _ROUNDS + 1):
                traffic = Traffic(self.qnn, self.samples)
                missing = sparsity - traffic.sparsity
                is_near = missing <= 0 and (missing >= -_NEAR_ENOUGH or attempt >= _ROUNDS)
                if is_near or attempt == 2 * _ROUNDS:
                    break
                if not self._change(self._zones_for(missing + _NEAR_ENOUGH / 2, traffic), traffic):
                    break
        if traffic.sparsity < sparsity:
            raise ValueError(_out_of_reach(sparsity, traffic.sparsity))

    def _change(self, zones: dict[str, Tensor], traffic: Traffic) -> bool:
        """Set the zones, and correct the biases. False if they are the same as before."""
        lost = {}
        for name, sizes in zones.items():
            layer = self._layers[name]
            old, z = (
                layer.dead_zone.reshape(-1, 1),
                torch.arange(-layer.window, layer.window + 1).to(sizes),
            )
            silenced = (z.abs() <= sizes[:, None]).int() - (z.abs() <= old).int()
            # Where only the spared tokens matter, a new bias would only spoil them.
            mean = (traffic.shares[name] * silenced * z).sum(1) * (self._harms[name] > 0)
            worth = mean.view(layer.channels or ()).float() * layer.grid[0]
            lost[name] = worth.expand(1, *self._shapes[name]).contiguous()
        if all(x.equal(self._layers[name].dead_zone.flatten()) for name, x in zones.items()):
            return False
        self._set(zones)
        correct_biases(self.qnn, lost)
        return True

    def _set(self, zones: dict[str, Tensor]) -> None:
        for name, sizes in zones.items():
            self._layers[name].set_dead_zone(sizes, self._layers[name].spared_tokens)

    def _zones_for(self, gain: float, traffic: Traffic) -> dict[str, Tensor]:
        """The cheapest dead zones that add ``gain`` to the sparsity of those that are set now."""
        prices, savings, wanted = {}, [], gain * traffic.macs
        for name, layer in self._layers.items():
            shares, macs = traffic.shares[name], self._macs[name].double()[:, None]
            # The largest code always fires.
            sizes = torch.arange(1, layer.window, device=shares.device)
            saved = (shares[:, layer.window + sizes] + shares[:, layer.window - sizes]) * macs
            wanted += float(saved[sizes <= layer.dead_zone.reshape(-1, 1)].sum())
            errors = (sizes * layer.grid[0].double().reshape(-1, 1)).square()
            price = errors * self._harms[name][:, None] / macs
            prices[name] = price.nan_to_num(torch.inf, torch.inf)
            savings.append(saved.flatten())
        if wanted <= 0 or not sum(map(len, savings)):
            return {name: x.new_zeros(len(x), dtype=torch.int64) for name, x in prices.items()}
        ranked, order = torch.cat([x.flatten() for x in prices.values()]).sort()
        enough = torch.searchsorted(torch.cat(savings)[order].cumsum(0), wanted)
        limit = ranked[enough.clamp(max=len(ranked) - 1)]
        return {name: ((x <= limit) & x.isfinite()).sum(1) for name, x in prices.items()}


def _tokens_to_spare(layer: Quantizer, squares: Tensor) -> int:
    """How many leading tokens usually matter far more than the rest, as a class token does."""
    if squares.dim() != 3 or len(layer.channels or ()) != 1:
        return 0
    of_tokens = (squares * layer.grid[0].square()).sum(2).median(0).values
    return int((of_tokens[:_MOST_SPARED] > _SPARED_FROM * of_tokens.median()).cumprod(0).sum())


def _usual_sum(squares: Tensor) -> Tensor:
    """The sum of the pieces. A sample at a tipping point has a hundred times the usual gradient."""
    totals = squares.flatten(1).sum(1)
    weights = (_ODD_FROM * totals.median() / totals).nan_to_num(1).clamp(max=1)
    return torch.tensordot(weights.where(totals.median() > 0, 1), squares, 1)


def _out_of_reach(sparsity: float, reached: float) -> str:
    return (
        f"sparsity {sparsity:g} is out of this network's reach: with the widest dead zones it has "
        f"{reached:.3f}; ask for less, or give every layer a window of at most "
        f"{MAX_SIGNED_WINDOW} (input_window too), so that its codes can be signed"
    )
