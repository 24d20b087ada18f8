"""First-spike neurons and layers for spikingjelly 2.0 and 0.0.0.0.14."""

from lapis_snn.common.extras import require

try:
    require("spikingjelly.activation_based.neuron", "spikingjelly")
except ImportError as error:
    raise ImportError(
        f"{error}. But if your code imports spikingjelly.clock_driven, as code for 0.0.0.0.12 "
        "does, run pip install spikingjelly==0.0.0.0.14 instead: it has both, and 2.0 lacks yours"
    ) from error

from lapis_snn.neurons.firing_report import firing_report
from lapis_snn.neurons.initializing import init_first_spike
from lapis_snn.neurons.mixing import SpikeTimeAttention
from lapis_snn.neurons.spikingjelly.attention import LapisAttention
from lapis_snn.neurons.spikingjelly.converted import ConvertedNetwork
from lapis_snn.neurons.spikingjelly.neuron import TTFSLIFNode
from lapis_snn.neurons.spikingjelly.swap.attention import register_attention, replace_attention
from lapis_snn.neurons.spikingjelly.swap.neurons import replace_neurons
from lapis_snn.neurons.spikingjelly.uncert import UncertSelector
from lapis_snn.neurons.windows import Sustain

__all__ = [
    "ConvertedNetwork",
    "LapisAttention",
    "SpikeTimeAttention",
    "Sustain",
    "TTFSLIFNode",
    "UncertSelector",
    "firing_report",
    "init_first_spike",
    "register_attention",
    "replace_attention",
    "replace_neurons",
]
