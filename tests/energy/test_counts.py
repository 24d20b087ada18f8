import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from lapis_snn import energy
from lapis_snn import nn as ours
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.models import lapis_vit
from tests.quantize.random_networks import random_network

# A price that is a width: additions cost their bits, and everything else nearly nothing.
BY_BITS = energy.Prices(add_8=8, add_32=32, multiply_8=1000, float_mac=1e-9, table_bit=1e-9)


@pytest.fixture
def small():
    """Three inputs, two neurons and one logit, at window 3, with codes that equal values."""
    qnn = nn.Sequential(
        ours.InputQuantizer((3,), window=3),
        ours.QuantizedLinear(3, 2, bias=False),
        ours.Quantizer(window=3),
        ours.QuantizedLinear(2, 1, bias=False),
    )
    qnn[0].log_step.zero_()
    qnn[1].weight.data = torch.tensor([[1.0, 1, 0], [-1, 0, 0]])
    qnn[2].log_step.data.zero_()
    qnn[3].weight.data = torch.tensor([[1.0, 1]])
    return to_snn(freeze(qnn))


def test_counts_equal_those_worked_out_on_paper(small):
    # The inputs fire 2 and 1 times, and the neurons, at codes (3, 0) and (0, 0), 1 and 0 times.
    report = energy.estimate(small, [torch.tensor([[2.0, 1, 0], [0, 0, 3]])])
    assert {name: layer.operations for name, layer in report.layers.items()} == {
        "0": {"multiplication": 3},
        # The three inputs have 2, 1 and 0 synapses, since a weight of 0 is none. Each neuron adds
        # its current 3 times and its bias once. Its unit, 1/127, is shifted to 1/508, the first
        # below the 1/256 that window 3 asks for.
        "1": {"synaptic": (2 + 1 + 0) / 2, "membrane": 2 * (3 + 1), "shift": 2},
        # Each of 3 steps compares 2 neurons with one level, and lowers that level.
        "2": {"comparison": 3 * (2 + 1)},
        "3": {"synaptic": 0.5 * 1, "membrane": 1 * (3 + 1)},
        "logits": {"multiplication": 1},
    }
    assert report.total.dense_macs == 3 * 2 + 2 * 1
    assert report.total.spikes_per_neuron == (1.5 + 0.5) / (3 + 2)
    assert (report.samples, report.latency_steps) == (2, 2 * 3)


def test_additions_are_priced_at_the_width_of_their_accumulators(small):
    layer = energy.estimate(small, [torch.tensor([[2.0, 1, 0]])], prices=BY_BITS).layers["1"]
    # Signed, the current (127 + 127) takes 9 bits, the membrane (3 * 254) 11, and 4 times it 13.
    expected = {"synaptic": 3 * 9, "membrane": 2 * 3 * 11 + 2 * 13, "shift": 2 * 13}
    assert layer.picojoules_by_kind == pytest.approx(expected)
    assert layer.dense_picojoules["int8"] == pytest.approx(6 * (1000 + 11))
    assert layer.dense_picojoules["int8_skipping_zeros"] == pytest.approx(3 * (1000 + 11))


def test_the_named_tables_hold_the_45_nm_prices(small):
    table = energy.PRICES["45nm"]
    assert [table.of("add", 8), table.of("add", 32), table.of("multiply", 8)] == [0.03, 0.1, 0.2]
    layer = energy.estimate(small, [torch.tensor([[2.0, 1, 0]])], prices="45nm-float").layers["1"]
    assert layer.picojoules == pytest.approx(0.9 * (3 + 8 + 2))
    assert layer.dense_picojoules["float32"] == pytest.approx(4.6 * 6)
    assert layer.dense_picojoules["float32_skipping_zeros"] == pytest.approx(4.6 * 3)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(15))
def test_the_dense_count_agrees_with_torchs_flop_counter(seed):
    model, batch = random_network(seed)
    with FlopCounterMode(display=False) as counter:
        model(batch[:1])
    report = energy.estimate(freeze(quantize(model, [batch], 15, input_window=15)), [batch])
    assert 2 * report.total.dense_macs == counter.get_total_flops()


@pytest.mark.parametrize("signed", [False, True])
def test_synaptic_counts_follow_the_recorded_spikes_through_padding_groups_and_pools(signed):
    model = nn.Sequential(
        nn.Conv2d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2),
        nn.ReLU(),
        nn.AvgPool2d(2, stride=1),
        nn.Flatten(),
        nn.Linear(6 * 4 * 4, 7),
    )
    batch = torch.randn(5, 4, 9, 9)
    snn = to_snn(freeze(quantize(model, [batch], 15, input_window=15, signed=signed)))
    fired = {name: spikes.abs().sum(0) for name, spikes in snn.record(batch).items()}
    layers = energy.estimate(snn, batch.split(2)).layers

    # The input has negative values, so in unsigned codes its padding is a spike too.
    padded = F.pad(fired["input"], [2] * 4, value=0 if signed else 1)
    synapses = {name: (snn[name].weight != 0).float() for name in ("0", "4")}
    arrivals = F.conv2d(padded, synapses["0"], stride=2, dilation=2, groups=2)
    assert layers["0"].operations["synaptic"] == pytest.approx(arrivals.sum().item() / 5)
    pooled = F.avg_pool2d(fired["1"], 2, 1, divisor_override=1)
    arrivals = F.linear(pooled.flatten(1), synapses["4"])
    assert layers["4"].operations["synaptic"] == pytest.approx(arrivals.sum().item() / 5)
    assert layers["1"].spikes_per_neuron == pytest.approx(fired["1"].mean().item())


def test_the_attention_path_stands_against_dot_product_attention():
    snn = to_snn(freeze(lapis_vit("tiny", image_size=8, channels=1, classes=10)))
    batch, tokens, dim, heads, blocks = torch.rand(3, 1, 8, 8), 16, 64, 2, 2
    report = energy.estimate(snn, [batch])

    x, projection = torch.rand(tokens, dim), torch.rand(dim, dim)
    with FlopCounterMode(display=False) as counter:
        q, k, v = ((x @ projection).view(tokens, heads, -1).transpose(0, 1) for _ in range(3))
        ((q @ k.mT).softmax(2) @ v).transpose(0, 1).flatten(1) @ projection
    assert 2 * report.attention.dense_macs == blocks * counter.get_total_flops()
    assert report.attention.operations["distance"] == blocks * 3 * tokens**2 * dim
    assert report.attention.operations["table"] == blocks * heads * tokens**2

    v_spikes = snn.record(batch)["blocks.0.attention.v"].sum().item() / 3
    mixing = report.layers["blocks.0.attention.mixed"].operations["synaptic"]
    assert mixing == pytest.approx(v_spikes * tokens)
    # The input, the stem, six windows a block, and the output.
    assert report.latency_steps == 15 * (1 + 1 + 6 * blocks + 1)


def test_an_assumed_rate_scales_the_synapses(small):
    report = energy.estimate(small, firing_rate=0.25)
    assert report.total.operations["synaptic"] == 0.25 * (3 + 2)
    assert "assumed" in str(report)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"batches": []}, "no sample"),
        ({"batches": [torch.full((1, 3), torch.nan)]}, "NaN"),
        ({"batches": [torch.rand(1, 4)]}, "takes inputs shaped"),
        ({}, "either"),
        ({"batches": [torch.rand(1, 3)], "firing_rate": 0.5}, "either"),
        ({"firing_rate": 25}, "0..1"),
        ({"firing_rate": 0.5, "prices": "7nm"}, "45nm"),
    ],
)
def test_bad_input_is_refused(small, options, reason):
    with pytest.raises(ValueError, match=reason):
        energy.estimate(small, **options)


def test_a_files_name_is_refused():
    with pytest.raises(ValueError, match="load opens a saved one"):
        energy.estimate("snn.safetensors", [torch.rand(1, 3)])


@pytest.mark.parametrize("price", [0, -1, float("nan"), float("inf"), "0.1", True])
def test_a_price_must_be_a_positive_number(price):
    with pytest.raises(ValueError, match="add_8"):
        energy.Prices(add_8=price)
