"""One-spike networks as graphs of Lava processes, against our own SNN."""

import json
import multiprocessing

import h5py
import pytest
import torch
from lava.proc.conv.models import PyConvModelFixed
from torch import nn

from lapis_snn import load, save
from lapis_snn.cli import main
from lapis_snn.converters import export_lava, freeze, load_lava, loihi_fit, quantize, to_snn
from lapis_snn.graph import Affinity, Fire, Narrow, Rectify, SpikingNetwork
from lapis_snn.graph.nodes.attention import affinity_table
from lapis_snn.models import lapis_vit
from lapis_snn.nn import (
    InputQuantizer,
    LapisAttention,
    QuantizedConv1d,
    QuantizedConv2d,
    QuantizedLinear,
    Quantizer,
    wiring,
)
from tests.export.networks import TwoWays, digits, quantized, small_cnn, three_inputs, trained_snn
from tests.support import ROOT


class Branches(nn.Module):
    """A signed input, odd convolutions, a skip, branches of unlike depth, and uneven pools."""

    def __init__(self):
        super().__init__()
        self.input = InputQuantizer((1, 8, 8), 7)
        self.first = nn.Sequential(QuantizedConv2d(1, 4, (3, 2), (1, 2), 1), Quantizer(7))
        self.second = QuantizedConv2d(4, 4, 3, padding=2, dilation=2, groups=2, weight_bits=4)
        self.codes, self.side_codes = Quantizer(7), Quantizer(7)
        self.join = wiring.Concat(1)
        self.largest, self.mean = nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d((3, 2))
        self.head = nn.Sequential(nn.Flatten(), QuantizedLinear(12 * 3 * 2, 10))

    def forward(self, x):
        early = self.first(self.input(x))
        total = self.second(early) + early
        joined = self.join(self.join(early, self.codes(total)), self.side_codes(total))
        return self.head(self.mean(self.largest(joined)))


class CrossAttention(nn.Module):
    """Queries from rows, keys from fewer and later tokens, and a mean of membranes."""

    def __init__(self):
        super().__init__()
        self.input = nn.Sequential(InputQuantizer((1, 8, 8), 9), wiring.Reshape((8, 8)))
        self.context = nn.Sequential(QuantizedConv1d(8, 3, 1), Quantizer(9))
        self.attention = LapisAttention(8, 2, window=9, normalize="exact")
        self.mean, self.codes = nn.AvgPool1d(2), Quantizer(9)
        self.head = nn.Sequential(nn.Flatten(), QuantizedLinear(32, 10))

    def forward(self, x):
        rows = self.input(x)
        return self.head(self.codes(self.mean(self.attention(rows, self.context(rows)))))


def converted_cnn():
    layers = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    cnn = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 10)).eval()
    return trained_snn(quantize(cnn, [digits(256)], 15, input_window=15).train())


def narrowed_cnn():
    """Only very deep networks shed bits of their own accord."""
    encode, conv, fire, *rest = trained_snn(small_cnn())
    shifts = torch.tensor([0, 1, 5, 6]).view(4, 1, 1)
    narrow = Narrow("narrow", [conv.name], "membrane", conv.shape, 15, conv.bound, shifts=shifts)
    fire.inputs, fire.threshold = ("narrow",), fire.threshold >> shifts
    return SpikingNetwork([encode, conv, narrow, fire, *rest])


class Residual(nn.Module):
    """A float network whose stream passes ReLUs, with padding on one side only."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(1, 4, 2, padding="same")
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 1))
            for _ in "ab"
        )
        self.head = nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), nn.Linear(16, 10))

    def forward(self, x):
        x = self.stem(x).relu()
        for branch in self.branches:
            x = (x + branch(x)).relu()
        return self.head(x)


def residual_cnn():
    snn = to_snn(freeze(quantize(Residual(), [digits(256)], window=7, input_window=20)))
    assert any(isinstance(node, Rectify) for node in snn)
    assert any(len(node.threshold.unique()) > 1 for node in snn if isinstance(node, Fire))
    return snn


class Signed(nn.Module):
    """Values of both signs under a max pool, in a grouped convolution, in tokens and in a skip."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(1, 6, 3), nn.Conv2d(6, 6, 3, padding=1, groups=2)
        self.tokens, self.head = nn.Linear(9, 4), nn.Linear(24, 10)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x), 2)
        return self.head(self.tokens((x + self.grouped(x)).flatten(2)).flatten(1))


def signed_cnn():
    snn = to_snn(freeze(quantized(Signed)))
    assert all(node.signed for node in snn if node.fires)
    return snn


def signed_attention():
    """`quantize` mixes values by a node that has no process, so q and k get their signs here."""
    nodes = list(trained_snn(CrossAttention()))
    (affinity,) = (node for node in nodes if isinstance(node, Affinity))
    for node in nodes:
        if node.name in affinity.inputs:
            node.signed, node.zero_point = True, node.window
    tables = affinity_table(torch.tensor([9.0, 20.0]), longest=4 * 2 * affinity.window)
    affinity.signed, (affinity.mantissas, affinity.octaves) = True, tables
    return SpikingNetwork(nodes)


NETWORKS = {
    "signed CNN with dead zones": signed_cnn,
    "signed attention": signed_attention,
    "residual CNN with two windows": residual_cnn,
    "converted CNN": converted_cnn,
    "narrowed CNN": narrowed_cnn,
    "branches": lambda: trained_snn(Branches()),
    "cross attention": lambda: trained_snn(CrossAttention()),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_simulator_gives_the_logits_of_the_snn_on_twenty_digits(name, tmp_path):
    snn, (images, _) = NETWORKS[name](), digits(20)
    export_lava(snn, tmp_path / "net.h5")
    expected = snn(images)
    assert len(expected.unique(dim=0)) > 10
    assert torch.equal(load_lava(tmp_path / "net.h5")(images), expected)
    assert multiprocessing.active_children() == []


def test_the_command_verifies_the_transformer_of_the_demo_on_twenty_digits(tmp_path, capsys):
    snn = trained_snn(lapis_vit("tiny", image_size=8, channels=1, classes=10))
    assert len(snn(digits(20)[0]).unique(dim=0)) == 20
    save(snn, tmp_path / "snn.safetensors")
    line = f"export {tmp_path}/snn.safetensors --to lava --out {tmp_path}/net.h5 --verify --json"
    assert main(line.split()) == 0
    assert json.loads(capsys.readouterr().out)["verified_samples"] == 20


def test_several_inputs_and_outputs_with_a_zero_point_for_each_channel(tmp_path):
    x = three_inputs()
    snn = to_snn(freeze(quantize(TwoWays(), [x], window=9, input_window=31)))
    x = {key: batch[:6] for key, batch in x.items()}
    export_lava(snn, tmp_path / "net.h5")
    network = load_lava(tmp_path / "net.h5")
    torch.testing.assert_close(network(**x), snn(**x), rtol=0, atol=0)
    assert network.latencies == {"logits": 31 + 9, "more": (31, 31)}
    assert (network.latency, network.period) == (loihi_fit(snn).latency_steps, 31)


def test_lavas_own_model_of_a_convolution_gives_the_same_logits(tmp_path, monkeypatch):
    snn, (images, _) = trained_snn(Branches(), steps=3), digits(3)
    monkeypatch.setattr(
        "lapis_snn.converters.export.lava.run_circuit.QuickConvModel", PyConvModelFixed
    )
    assert export_lava(snn, tmp_path / "net.h5", verify_on=[images]).verified_samples == 3


def test_verification_tells_of_a_state_that_the_simulator_holds_and_the_chip_would_not(tmp_path):
    snn, (images, _) = trained_snn(small_cnn(), steps=3), digits(3)
    snn["6"].bias.fill_(2**23 - 1)
    with pytest.warns(UserWarning, match="logits: on this data its state takes 25 bits"):
        report = export_lava(snn, tmp_path / "net.h5", verify_on=[images])
    assert len(report.to_dict()["overflows"]) == 1


@pytest.mark.parametrize("name", ["snn", "format_2"])
def test_a_file_of_an_earlier_release_gives_the_logits_of_its_network(name):
    folder = ROOT / "tests" / "lava" / "released"
    snn = load(folder / f"{name}.safetensors")
    x = digits(5)[0]
    assert len(snn(x).unique(dim=0)) == 5
    assert torch.equal(load_lava(folder / f"{name}.h5")(x), snn(x))


@pytest.fixture
def exported(tmp_path):
    export_lava(trained_snn(small_cnn(), steps=1), tmp_path / "net.h5")
    return tmp_path / "net.h5"


def test_the_loader_names_a_bad_input_and_passes_an_empty_batch(exported):
    network = load_lava(exported)
    assert network(torch.zeros(0, 1, 8, 8)).shape == (0, 10)
    with pytest.raises(ValueError, match="NaN"):
        network(torch.full((1, 1, 8, 8), torch.nan))
    with pytest.raises(ValueError, match="8, 8"):
        network(torch.zeros(1, 64))


def test_an_interrupted_run_leaves_no_process_behind(exported, monkeypatch):
    def interrupt(runtime):
        assert multiprocessing.active_children()
        raise KeyboardInterrupt

    monkeypatch.setattr("lava.magma.runtime.runtime.Runtime._get_resp_for_run", interrupt)
    with pytest.raises(KeyboardInterrupt):
        load_lava(exported)(torch.rand(1000, 1, 8, 8))
    assert multiprocessing.active_children() == []


def test_the_loader_tells_a_newer_a_cut_and_a_missing_file_apart(exported):
    with h5py.File(exported, "r+") as file:
        file.attrs["lapis_snn_format"] = 99
    with pytest.raises(ValueError, match="upgrade lapis-snn"):
        load_lava(exported)
    exported.write_bytes(exported.read_bytes()[:5000])
    with pytest.raises(ValueError, match="is cut"):
        load_lava(exported)
    with pytest.raises(FileNotFoundError):
        load_lava(exported.with_name("absent.h5"))
