"""The bits that a layer moves, in the SNN and run dense, and their energy.

All keep everything in small memories beside the arithmetic, and none uses a weight twice for one
read. There are two dataflows:

- Spikes come in any order, so the SNN's sums stay in memory. A dense network finishes each sum in
  a register, and reads an activation for each multiply-accumulate.
- *Sorted*: spikes are first sorted by time. Both networks then finish `LANES` sums at once in
  registers, and read their inputs again for each such group.
"""

import math

from lapis_snn.energy.prices import Prices
from lapis_snn.graph.cost import Cost, Work

_FLOAT_BITS = 32
_INTEGER_BITS = 8
#: Neurons that one read of an input serves in the sorted dataflow, as in SpinalFlow.
LANES = 128
_LISTED_ADDRESS_BITS = 16
# Sorting reads a spike to count it, reads it again, and writes it to its place.
_ACCESSES_TO_SORT = 3


def snn_traffic(
    cost: Cost, neurons: int, spikes: float, prices: Prices, sorted: bool = False
) -> dict[str, float]:
    """Picojoules for reading weights, for reading and writing state, and for routing spikes."""
    deliveries = sum(work.number for work in cost.work if work.kind == "synaptic")
    in_memory = [x for x in cost.work if not (sorted and (x.in_registers or x.kind == "synaptic"))]
    state = sum(work.number * work.bits * _accesses(work) for work in in_memory)
    if sorted:
        listed = deliveries * _rereads(cost) + spikes * _ACCESSES_TO_SORT
        state += listed * _LISTED_ADDRESS_BITS
    return {
        "weights": deliveries * cost.weight_bits * prices.memory_bit,
        "state": state * prices.memory_bit,
        "routing": spikes * _address_bits(neurons) * prices.route_bit,
    }


def dense_traffic(
    cost: Cost, neurons: int, spikes: float, prices: Prices, sorted: bool = False
) -> dict[str, float]:
    """Picojoules for each rival. A MAC reads two operands; an activation is sent, and written."""
    picojoules = {}
    for rival, bits in ("float32", _FLOAT_BITS), ("int8", _INTEGER_BITS):
        # An integer rival stores its weights as narrowly as the SNN does.
        weight_bits = bits if rival == "float32" else min(bits, cost.weight_bits)
        whole = neurons * bits
        listed = min(whole, spikes * (bits + _address_bits(neurons)))
        for name, macs, sent, address in (
            (rival, cost.macs, whole, 0),
            (f"{rival}_skipping_zeros", cost.nonzero_macs, listed, _LISTED_ADDRESS_BITS),
        ):
            input_bits = min(bits, (bits + address) * _rereads(cost)) if sorted else bits
            read = macs * (weight_bits + input_bits)
            picojoules[name] = (read + sent) * prices.memory_bit + sent * prices.route_bit
    return picojoules


def _rereads(cost: Cost) -> float:
    """How often an input is read in the sorted dataflow, for each of its synapses."""
    return math.ceil(cost.fan_out / LANES) / cost.fan_out


def _accesses(work: Work) -> int:
    """How many values of its own width one operation reads or writes."""
    if work.circuit == "read":
        # A table's read is its whole price already.
        return 0
    if work.kind == "membrane":
        return 3
    return 2 if work.kind in ("synaptic", "multiplication") else 1


def _address_bits(neurons: int) -> int:
    return max(1, (neurons - 1).bit_length())
