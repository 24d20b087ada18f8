"""What one of torch's operators costs in a running network, told from its operands."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lapis_snn.energy.host_signals import Signals, Sums
from lapis_snn.energy.host_synapses import Drive, Synapses
from lapis_snn.graph.cost import Cost, Work

aten = torch.ops.aten

#: The width at which a host's float32 weights and membranes are priced.
BITS = 32
_UNCOUNTED = re.compile(r"attention|transformer|rnn|cdist|trilinear|_sparse_|^lapis_snn")


@dataclass
class Product:
    """One call of synapses, or one product of matrices.

    Attributes:
        real_input: What it multiplied, if that was not spikes.
        sums: Its output, if a later layer could be folded into it.
    """

    cost: Cost
    real_input: Tensor | None = None
    sums: Sums | None = None


def product_cost(func: Any, args: Any, output: Any, signals: Signals) -> Product | None:
    """The cost of a product of matrices or a convolution; None for any other operator."""
    kind = func.overloadpacket
    if kind in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm):
        left, right = args[:2] if kind in (aten.mm, aten.bmm) else args[1:3]
        if signals.is_constant(right):
            return None if signals.is_constant(left) else _linear(left, right, output, signals)
        if signals.is_constant(left):
            return _linear(right.mT, left.mT, output.mT, signals)
        signals.mark_read(args)
        sides = (left, right.shape[-1]), (right, left.shape[-2])
        return min((dense_cost(x, fan_out, signals) for x, fan_out in sides), key=_expense)
    if kind is aten.mv:
        return dense_cost(args[0], 1, signals)
    if kind is aten.convolution:
        return _convolution(signals, output, *args)
    if str(kind) == "lapis_snn.attention":
        q, k, v = args[:3]
        macs = math.prod(q.shape[:3]) * k.shape[2] * (q.shape[3] + v.shape[3])
        return Product(_multiplied(macs, macs), q)
    if _UNCOUNTED.search(str(kind)):
        raise ValueError(
            f"the operations of {kind} cannot be counted; write that layer with linear maps, "
            "convolutions and matrix products"
        )
    return None


def wiring_cost(func: Any, args: Any, output: Any, signals: Signals) -> Cost:
    """The cost of a gate, of a sum of spikes, or of a residual sum."""
    kind = func.overloadpacket
    terms = [x for x in args if isinstance(x, Tensor) and x.numel() > 1]
    terms = [x for x in terms if not signals.is_constant(x)]
    if kind is aten.sum and terms and (spikes := signals.spikes(terms[0])) is not None:
        return Cost([Work("synaptic", _total(spikes), BITS)])
    if len(terms) == 2 and kind in (aten.add, aten.add_):
        return Cost([Work("membrane", output.numel(), BITS)])
    if len(terms) == 2 and kind is aten.mul:
        if all(signals.spikes(x) is None for x in terms):
            return _multiplied(output.numel(), int(output.count_nonzero()))
        tested = min(_total(x.expand(output.shape) != 0) for x in terms)
        return Cost([Work("comparison", tested, 1)], output.numel(), tested)
    return Cost()


def dense_cost(x: Tensor, fan_out: int, signals: Signals) -> Product:
    """Each value of ``x`` reaches ``fan_out`` synapses."""
    signals.mark_read(x)
    macs, nonzero = x.numel() * fan_out, _total(x != 0) * fan_out
    if (spikes := signals.spikes(x)) is None:
        return Product(_multiplied(macs, nonzero), x)
    return Product(_added(_total(spikes) * fan_out, macs, nonzero))


def _linear(x: Tensor, weight: Tensor, output: Tensor, signals: Signals) -> Product:
    """``x @ weight``."""
    if weight.dim() == 3 and len(weight) > 1 and weight.stride(0):
        return dense_cost(x, weight.shape[-1], signals)
    synapses = Synapses((weight[0] if weight.dim() == 3 else weight).T.ne(0).float().cpu())
    fan_out = weight.shape[-1]
    return _weighted(x, -1, synapses, output, x.numel() * fan_out, signals)


def _convolution(
    signals: Signals, output: Tensor, x: Tensor, weight: Tensor, _: Any, *geometry: Any
) -> Product:
    *sliding, transposed, extra, groups = geometry
    macs = (x if transposed else output).numel() * math.prod(weight.shape[1:])
    present = weight.ne(0).float().cpu()
    if not transposed:
        axes = x.dim() - 2
        stride, padding, dilation = (tuple(x) * (axes // len(x)) for x in sliding)
        synapses = Synapses(present, stride, padding, dilation, groups)
        return _weighted(x, 1, synapses, output, macs, signals)

    def deliveries(values: Tensor, taps: Tensor) -> float:
        fan_out = taps.sum(1, keepdim=True).double()
        return _total(aten.convolution(_summed(values, 1), fan_out, None, *sliding, True, extra, 1))

    signals.mark_read(x)
    nonzero = deliveries(x != 0, torch.ones_like(present))
    if (spikes := signals.spikes(x)) is None:
        return Product(_multiplied(macs, nonzero), x)
    return Product(_added(deliveries(spikes, present), macs, nonzero))


def _weighted(
    x: Tensor, axis: int, synapses: Synapses, output: Tensor, macs: int, signals: Signals
) -> Product:
    """A layer whose channels lie along ``axis``. It may read spikes through the layer before."""
    every = synapses._replace(present=torch.ones_like(synapses.present))
    nonzero = every.deliveries(_summed(x != 0, axis))
    read, places = ((), ()) if axis == -1 else (x.shape[2:], output.shape[2:])
    drive = None
    if (spikes := signals.spikes(x)) is not None:
        drive = Drive(_summed(spikes, axis), synapses, places)
    elif earlier := signals.sums(x, axis):
        drive = earlier.drive.followed_by(synapses, read)
        earlier.is_folded |= drive is not None
    if drive is None:
        signals.mark_read(x)
        return Product(_multiplied(macs, nonzero), x)
    sums = Sums(drive if synapses.is_pointwise else drive._replace(places=places))
    signals.mark_sums(output, axis, sums)
    return Product(_added(drive.synapses.deliveries(drive.spikes), macs, nonzero), sums=sums)


def _summed(values: Tensor, axis: int) -> Tensor:
    """Over steps and samples, to ``[1, channels, *places]``."""
    rows = values.flatten(0, -2) if axis == -1 else values
    return rows.cpu().sum(0, keepdim=True, dtype=torch.float64)


def _added(deliveries: float, macs: int, nonzero: float) -> Cost:
    return Cost([Work("synaptic", deliveries, BITS)], macs, nonzero)


def _multiplied(macs: int, nonzero: float) -> Cost:
    return Cost([Work("multiplication", macs, BITS, "float mac")], macs, nonzero)


def _expense(product: Product) -> tuple[bool, float]:
    """Of a product's two factors, the one with the fewest spikes drives it."""
    return product.real_input is not None, product.cost.work[0].number


def _total(x: Tensor) -> float:
    return x.cpu().sum(dtype=torch.float64).item()
