"""Memory traffic and routing, against a count by hand."""

import pytest
import torch
from torch import nn

from lapis_snn import energy
from lapis_snn.converters import freeze
from lapis_snn.nn import InputQuantizer, QuantizedLinear


@pytest.fixture
def report():
    """3 of 16 inputs fire, into 5 neurons whose 4-bit weights are all 7."""
    network = freeze(
        nn.Sequential(InputQuantizer((16,), 15), QuantizedLinear(16, 5, weight_bits=4))
    )
    network["1"].weight.fill_(7)
    x = (torch.arange(16) < 3).float()[None]
    return energy.estimate(network, [x], prices=energy.Prices(memory_bit=2, route_bit=100))


def test_the_snn_reads_a_weight_and_updates_a_sum_for_each_delivery(report):
    layer = report.layers["1"]
    assert layer.traffic_picojoules["weights"] == 3 * 5 * 4 * 2
    # A current of up to 112 takes 8 bits, and a membrane of up to 1,680 takes 12.
    least = (3 * 5 * 2 * 8 + 5 * 15 * 3 * 12) * 2
    # Each neuron also takes its gain and its bias once.
    assert least < layer.traffic_picojoules["state"] <= least + 5 * (2 + 3) * 32 * 2
    assert report.layers["0"].traffic_picojoules["routing"] == 3 * 4 * 100


def test_a_dense_rival_reads_two_operands_a_mac_and_sends_its_activations(report):
    assert report.total.dense_traffic_picojoules == {
        "float32": 80 * 64 * 2 + 16 * 32 * 102,
        "float32_skipping_zeros": 15 * 64 * 2 + 3 * (32 + 4) * 102,
        "int8": 80 * (8 + 4) * 2 + 16 * 8 * 102,
        "int8_skipping_zeros": 15 * (8 + 4) * 2 + 3 * (8 + 4) * 102,
    }


def test_the_full_energy_is_arithmetic_and_traffic_on_both_sides(report):
    total = report.to_dict()["total"]
    full = total["picojoules"] + sum(total["traffic_picojoules"].values())
    dense = total["dense_picojoules"]["int8"] + total["dense_traffic_picojoules"]["int8"]
    assert (total["full_picojoules"], total["full_ratios"]["int8"]) == (full, dense / full)
    assert "full energy" in str(report) and "memory: weights" in report.table()
