"""Layers."""

from lapis_snn.nn.attention import LapisAttention
from lapis_snn.nn.laplex import LaplexLinear
from lapis_snn.nn.quantizers import InputQuantizer, Quantizer
from lapis_snn.nn.synapses import QuantizedConv1d, QuantizedConv2d, QuantizedConv3d, QuantizedLinear
from lapis_snn.nn.uncert import UncertSelector

__all__ = [
    "InputQuantizer",
    "LapisAttention",
    "LaplexLinear",
    "QuantizedConv1d",
    "QuantizedConv2d",
    "QuantizedConv3d",
    "QuantizedLinear",
    "Quantizer",
    "UncertSelector",
]
