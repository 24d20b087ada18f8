"""First-spike neurons and layers for snntorch."""

# ruff: noqa: E402

from lapis_snn.common.extras import require

require("snntorch", "snntorch")

from lapis_snn.neurons.firing_report import firing_report
from lapis_snn.neurons.initializing import init_first_spike
from lapis_snn.neurons.mixing import SpikeTimeAttention
from lapis_snn.neurons.snntorch.attention import LapisAttention
from lapis_snn.neurons.snntorch.converted import ConvertedNetwork
from lapis_snn.neurons.snntorch.neuron import TTFSLeaky
from lapis_snn.neurons.snntorch.replacing import replace_neurons
from lapis_snn.neurons.snntorch.resetting import reset
from lapis_snn.neurons.snntorch.stepping import Unrolled
from lapis_snn.neurons.snntorch.uncert import UncertSelector
from lapis_snn.neurons.windows import Sustain

__all__ = [
    "ConvertedNetwork",
    "LapisAttention",
    "SpikeTimeAttention",
    "Sustain",
    "TTFSLeaky",
    "UncertSelector",
    "Unrolled",
    "firing_report",
    "init_first_spike",
    "replace_neurons",
    "reset",
]
