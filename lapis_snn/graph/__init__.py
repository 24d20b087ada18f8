"""Frozen networks: one list of integer nodes, which runs on codes or on spikes."""

# Importing a node type lets files hold it.
# ruff: noqa: F401
from lapis_snn.graph.node import NODE_TYPES, Node
from lapis_snn.graph.nodes.attention import Affinity, Attend, DotAffinity, Mix
from lapis_snn.graph.nodes.fire import Fire, Ladder
from lapis_snn.graph.nodes.io import Encode, EncodeOnLadder, Readout
from lapis_snn.graph.nodes.linear import Conv, Linear, Skip
from lapis_snn.graph.nodes.masked import MaskedAffinity, MaskedDotAffinity
from lapis_snn.graph.nodes.matrix_product import MatrixProduct
from lapis_snn.graph.nodes.membrane import Narrow, Rectify, Sum
from lapis_snn.graph.nodes.norm import Norm
from lapis_snn.graph.nodes.pool import MaxPool, SumPool
from lapis_snn.graph.nodes.product import Product
from lapis_snn.graph.nodes.score import Score
from lapis_snn.graph.nodes.shape import Concat, Pad, PadSpikes, Permute, Reshape, Take
from lapis_snn.graph.nodes.text import Embed, MaskedMean, Tokens
from lapis_snn.graph.nodes.tokens import (
    Gather,
    Group,
    Merge,
    Scatter,
    Select,
    Sizes,
    Stretch,
    Unpadded,
    Weigh,
)
from lapis_snn.graph.runner import IntegerNetwork, SpikingNetwork

__all__ = ["IntegerNetwork", "SpikingNetwork"]
