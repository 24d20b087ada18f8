"""Loihi's ranges and sizes, where each was published, and how many cores a layer takes."""

import math

WEIGHTS = (-256, 254)
LARGEST_THRESHOLD = 2**17 - 1
FULL_DECAY = 4096
LONGEST_DELAY = 62
INPUT_BITS = 16
STATE_BITS = 24
CORES_ON_A_CHIP = 128
NEURONS_IN_A_CORE = 8192
BYTES_IN_A_CORE = 192 * 1024

# Of one-spike networks on stock neurons. Two synapses, whose exponents differ by 8, carry a pulse
# of up to 127 * 257, and one pulse must lift a voltage from 0 to above the threshold.
LARGEST_PULSE = 127 * 257
STOCK_THRESHOLD = LARGEST_PULSE - 1

_BRIEF = "Intel's technology brief on Loihi 2 (2021)"
_LIF = "Lava's bit-accurate LIF (lava.proc.lif.models)"
_NETX = "lava-dl's netx (lava.lib.dl.netx.utils)"
SOURCES = {
    f"{CORES_ON_A_CHIP} cores a chip": _BRIEF,
    f"{BYTES_IN_A_CORE // 1024} KB a core": _BRIEF,
    f"{NEURONS_IN_A_CORE:,} neurons a core (a million a chip)": _BRIEF,
    f"{STATE_BITS}-bit state": _LIF,
    f"{INPUT_BITS}-bit synaptic input": _LIF,
    f"{LARGEST_THRESHOLD.bit_length()}-bit thresholds": _LIF,
    "8-bit weights": _NETX,
    f"delays up to {LONGEST_DELAY} steps": _NETX,
}

# Our assumption: beside its weight, a listed synapse needs the 13-bit number of its neuron.
_BYTES_OF_A_LISTED_SYNAPSE = 3


def weight_bytes(entries: int, nonzero: int) -> int:
    """The memory of 8-bit weights, stored whole or as a list, whichever is the smaller."""
    return min(entries, _BYTES_OF_A_LISTED_SYNAPSE * nonzero)


def cores_for(neurons: int, registers: int, weights: int = 0, kernels: int | None = None) -> int:
    """The cores of a layer that shares them with no other. Routing tables are not counted.

    Args:
        neurons: In the layer.
        registers: How many 24-bit values each neuron holds.
        weights: The bytes of all weights that reach the layer.
        kernels: Into how many equal parts they fall, each shared by as many neurons, and copied
            to every core that holds one of those. By default each neuron has its own.

    >>> cores_for(8193, 2), cores_for(1000, 2, weights=1000 * 1000)
    (2, 6)
    """
    kernels = kernels or neurons
    places, kernel, state = neurons // kernels, weights / kernels, registers * STATE_BITS // 8
    whole = min(NEURONS_IN_A_CORE // places, int(BYTES_IN_A_CORE // (kernel + places * state)))
    if whole:
        return math.ceil(kernels / whole)
    # A kernel that fills a core by itself is spread over several, which pass their sums on.
    spread = int(kernel // (BYTES_IN_A_CORE - state)) + 1
    at_once = min(NEURONS_IN_A_CORE, int((BYTES_IN_A_CORE - kernel / spread) // state))
    return kernels * spread * math.ceil(places / at_once)
