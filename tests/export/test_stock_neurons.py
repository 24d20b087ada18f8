"""Freezing for Loihi's stock neurons, and their fit report. None of this needs Lava."""

import json

import pytest
import torch
from torch import nn

from lapis_snn import graph, load, save
from lapis_snn.cli import main
from lapis_snn.converters import (
    compare,
    export_lava,
    export_nir,
    freeze,
    loihi_fit,
    quantize,
    to_snn,
    verify,
)
from lapis_snn.converters.export.lines import input_times
from lapis_snn.converters.export.stock.map_nodes import to_stock_circuit
from lapis_snn.converters.export.stock.simulate import simulate
from lapis_snn.models import lapis_vit
from tests.export.networks import STOCK_MODELS, digits, for_loihi, quantized, trained
from tests.quantize.random_networks import Residual, random_network
from tests.quantize.support import Apply, relative_error

each_model = pytest.mark.parametrize("make", STOCK_MODELS, ids=lambda make: make.__name__)
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@each_model
def test_a_network_for_loihi_has_no_gains_and_loses_little_more_than_its_qnn(make):
    x = digits(200)[0]
    model = trained(make(), steps=80).eval()
    qnn = quantize(model, [x], 15, input_window=15)
    network = freeze(qnn, target="loihi")
    for node in network:
        assert not isinstance(node, graph.Rectify | graph.Narrow)
        assert all((gain == 1).all() for key, gain in node.named_buffers() if "gain" in key)
    assert compare(model, network, [x]).error < 1.5 * compare(model, qnn, [x]).error
    assert verify(network, to_snn(network), [x[:20]])


@each_model
def test_the_circuit_gives_the_logits_within_the_widths_of_the_chip(make):
    snn, x = for_loihi(make), digits(30)[0]
    circuit = to_stock_circuit(snn, lag=1)
    *_, readout = simulate(circuit, input_times(snn, x))
    assert torch.equal((readout.voltage * torch.tensor(circuit.units["logits"])).float(), snn(x))
    report = loihi_fit(snn, [x])
    assert report.fits and not report.overflows
    for layer in report.layers:
        assert (layer.seen_input_bits or 0) <= (layer.input_bits or 0)
        assert (layer.seen_state_bits or 0) <= (layer.state_bits or 0)
    assert {layer.kind for layer in report.layers} <= {"LIF", "LIFReset", "Conv", "Sparse"}


def test_the_report_counts_the_clock_and_the_spikes_that_zeros_cost():
    x = digits(40)[0].clamp(min=0).flatten(1)
    mlp = nn.Sequential(nn.Linear(64, 12), nn.ReLU(), nn.Linear(12, 3))
    snn = to_snn(freeze(quantize(mlp, [x], 15, input_window=15), target="loihi"))
    report = loihi_fit(snn, x.split(16))
    assert report.spikes == 64 + 12
    own = sum(train.sum().item() for train in snn.record(x).values()) / len(x)
    assert report.zero_spikes == pytest.approx(report.spikes - own)
    # Four pulses for a neuron and two for a logit, each through at most two synapses.
    assert 4 * 12 <= report.clock_synapses <= 2 * (4 * 12 + 2 * 3)
    # Each window has a step for zeros, and each synapse takes one.
    assert (report.latency_steps, report.steps_per_sample, report.cores) == (2 * 17, 32, 3)
    assert f"76 spikes a sample, {report.zero_spikes:.0f} for zeros" in str(report)


def test_a_pool_before_a_convolution_joins_its_shared_weights():
    x = digits(40)[0].clamp(min=0)
    model = nn.Sequential(nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(1, 3, 3, padding=1))
    network = freeze(quantize(model, [x]), target="loihi")
    (synapses,) = (
        layer for layer in loihi_fit(network).layers if layer.name == "logits" and layer.synapses
    )
    assert (synapses.kind, synapses.stored_weights) == (
        "Conv",
        4 * network["2"].weight.count_nonzero(),
    )


def test_data_whose_sums_pass_the_range_of_a_threshold_is_reported():
    x, model = torch.rand(64, 4000), nn.Sequential(nn.Linear(4000, 2), nn.ReLU(), nn.Linear(2, 2))
    snn = to_snn(freeze(quantize(model, [x], 15, input_window=15), target="loihi"))
    assert loihi_fit(snn, [x]).overflows == []
    report = loihi_fit(snn, [(model[0].weight > 0).float()])
    assert report.overflows == ["1: on this data 2 sums pass the range of its threshold"]
    assert "note: 1: at worst its sums reach" in str(report)


def test_a_pulse_that_no_synapse_could_carry_is_refused(tmp_path):
    snn = for_loihi(STOCK_MODELS[-1])
    snn["3"].bias.fill_(40_000)
    with pytest.raises(ValueError, match="logits: a weight or a pulse of its clock passes"):
        export_lava(snn, tmp_path / "net.h5")
    assert list(tmp_path.iterdir()) == []


def test_one_message_lists_what_stock_neurons_cannot_do_and_names_the_export_that_can():
    vit = lapis_vit("tiny", image_size=4, channels=1, classes=10)
    with pytest.raises(ValueError, match=r"(?s)attention: blocks.0.*blocks.1.*export_lava"):
        freeze(vit, target="loihi")
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU())
    qnn = quantize(model, [torch.randn(64, 4)], 31)
    with pytest.raises(ValueError, match=r"(?s)norms: 1.*rise again: 3.*export_vectors"):
        freeze(qnn, target="loihi")
    with pytest.raises(ValueError, match='target must be "loihi" or None'):
        freeze(qnn, target="Loihi 2")


def test_a_relu_of_unknown_range_is_refused_with_a_way_out_that_works():
    def frozen(activation):
        branch = nn.Sequential(nn.Linear(4, 4), Apply(activation))
        return freeze(quantize(Residual(branch, nn.Identity()), [x], 31), target="loihi")

    x = torch.randn(64, 4)
    with pytest.raises(ValueError, match=r"unknown range.*clamp\(0, 1000\): branch"):
        frozen(torch.relu)
    assert loihi_fit(frozen(lambda x: x.clamp(0, 1000)), [x]).overflows == []


def test_weights_that_a_wide_pool_leaves_few_bits_are_warned_of():
    model = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    qnn = quantize(model, [torch.randn(16, 8, 32, 32)], 63)
    with pytest.warns(UserWarning, match="the weights into logits keep at most 3 bits"):
        freeze(qnn, target="loihi")


def test_a_saved_network_still_goes_to_stock_neurons_and_to_nir(tmp_path):
    save(for_loihi(STOCK_MODELS[0]), tmp_path / "snn.safetensors")
    snn = load(tmp_path / "snn.safetensors")
    assert all(layer.stock for layer in loihi_fit(snn).layers)
    assert export_nir(snn, tmp_path / "net.nir").metadata["steps"] > 7
    with pytest.raises(ValueError, match='target="loihi"'):
        export_nir(freeze(quantized(STOCK_MODELS[-1])), tmp_path / "other.nir")


def test_the_command_converts_for_loihi_and_says_what_that_cost(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = trained(STOCK_MODELS[-1](), steps=30).eval()
    save(quantize(model, [digits(256)[0] + 0.25]), "qnn.safetensors")
    line = "convert qnn.safetensors --target loihi --data digits --out snn.safetensors --json"
    assert main(line.split()) == 0
    figures = json.loads(capsys.readouterr().out)
    assert figures["agreement"] > 0.9 and figures["mismatches"] == 0
    assert all(layer.stock for layer in loihi_fit(load("snn.safetensors")).layers)
    save(freeze(load("qnn.safetensors")), "integer.safetensors")
    assert main(line.replace("qnn", "integer").split()) == 1
    assert "frozen already" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:quantize lost much", "ignore:for their sums")
@pytest.mark.parametrize("seed", range(14))
def test_a_random_network_runs_on_stock_neurons(seed):
    model, batch = random_network(seed)
    window = (3, 15, 31)[seed % 3]
    qnn = quantize(model, [batch], window, input_window=window)
    network = freeze(qnn, target="loihi")
    assert loihi_fit(network).fits
    circuit = to_stock_circuit(network, lag=1)
    *_, readout = simulate(circuit, input_times(network, batch))
    logits = (readout.voltage * torch.tensor(circuit.units["logits"])).float()
    assert torch.equal(logits, network(batch))
    with torch.no_grad():
        assert (
            relative_error(logits, model(batch))
            < 2 * relative_error(qnn(batch), model(batch)) + 0.02
        )
