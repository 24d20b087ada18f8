"""Fit reports, files and refusals, none of which needs Lava."""

import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert, energy, save
from lapis_snn.cli import main
from lapis_snn.converters import export_lava, freeze, load_lava, loihi_fit, quantize, to_snn
from lapis_snn.models import lapis_vit
from lapis_snn.nn import InputQuantizer, QuantizedConv2d, QuantizedLinear
from tests.export.networks import checkpoint, chip_weights, digits, small_cnn, trained_snn
from tests.support import need

h5py = need("h5py")


@pytest.fixture
def snn():
    return trained_snn(small_cnn(), steps=3)


@pytest.fixture
def refused(tmp_path):
    def check(model, message):
        with pytest.raises(ValueError, match=message):
            export_lava(model, tmp_path / "net.h5")
        assert list(tmp_path.iterdir()) == []

    return check


def test_a_checkpoint_becomes_a_netx_file_of_its_rounded_matrices(tmp_path):
    state = checkpoint()
    report = export_lava(state, tmp_path / "net.h5")
    with h5py.File(tmp_path / "net.h5") as file:
        assert list(file["layer"]) == ["0", "1"]
        for index, fit in enumerate(report.layers):
            layer, expected = file[f"layer/{index}"], chip_weights(state, index)
            assert layer["weight"][()].tolist() == expected.tolist()
            neuron = [layer[f"neuron/{key}"][()] for key in ("iDecay", "vDecay", "vThMant")]
            assert neuron == [2048, 1024, 80]
            assert fit.synapses == expected.count_nonzero() < expected.numel()
            assert fit.fan_in == expected.count_nonzero(1).max()
            assert fit.weights == (expected.min(), expected.max())
    assert report.neurons == 12 + 5


def test_the_report_bounds_the_state_by_a_steady_input():
    state = checkpoint()
    weight = chip_weights(state, 0)
    heaviest = max(weight.clamp(min=0).sum(1).max(), -weight.clamp(max=0).sum(1).min())
    fit = loihi_fit(state).layers[0]
    assert 2 ** (fit.input_bits - 2) <= heaviest < 2 ** (fit.input_bits - 1)
    # 64 state units to a weight, over decays of a half and a quarter.
    assert fit.state_bits == fit.input_bits + 6 + 1 + 2


def test_the_report_tells_of_clipped_weights_and_of_a_state_without_bound():
    state = checkpoint()
    state["blocks.0.synapse.laplex.in_scales"] *= 50
    state["blocks.1.neuron.voltage_decay"] *= 0
    weight = chip_weights(state, 0)
    text = str(loihi_fit(state))
    assert f"blocks.0: {int(((weight > 254) | (weight < -256)).sum())} weights are cut" in text
    assert "blocks.1: a decay is 0" in text


@pytest.mark.parametrize(
    ("key", "factor", "message"),
    [
        ("synapse.laplex.in_scales", 1e-4, "blocks.1: all its weights round to zero.*weight_scale"),
        ("synapse.laplex.in_anchors", torch.nan, "blocks.1: .*(NaN|finite)"),
        ("neuron.current_decay", torch.inf, "blocks.1: it holds NaN or infinity"),
        ("_extra_state", torch.tensor([2000, *[1] * 7]), "blocks.1: its threshold is 160,000"),
        ("_extra_state", torch.tensor([1, 3, *[1] * 6]), "blocks.1: .*scale of 192"),
    ],
)
def test_a_block_that_the_chip_cannot_hold_is_refused_by_name(refused, key, factor, message):
    state = checkpoint()
    state[f"blocks.1.{key}"] *= factor
    refused(state, message)


def test_unrounded_weights_are_refused_and_so_are_those_out_of_range(refused):
    state = checkpoint(scan=True)
    refused(state, "blocks.0: it runs on unrounded weights.*scan = False")
    state["blocks.0.synapse.laplex.in_scales"] *= 50
    refused(state, r"blocks.0: its weights span .* the chip holds -256\.\.254")


def test_a_matrix_too_large_to_write_is_refused_before_it_is_built(refused):
    refused(checkpoint((100_000, 100_000)), "blocks.0: a dense 100000 x 100000 matrix")


def test_a_checkpoint_must_be_a_whole_chain_of_our_blocks(refused):
    refused(checkpoint() | {"head.weight": torch.ones(2)}, "head.weight: a checkpoint must be")
    refused({}, "an empty checkpoint")
    state = checkpoint()
    del state["blocks.1.neuron.current_decay"]
    refused(state, "blocks.1: it lacks 'neuron.current_decay'")
    other = {key: value for key, value in checkpoint((9, 9, 9)).items() if "blocks.1" in key}
    refused(checkpoint() | other, "blocks.1: it takes 9 inputs, but blocks.0 gives 12")


def test_the_report_counts_a_convolution_without_its_padding_and_stores_it_once(snn):
    for node in snn:
        if hasattr(node, "weight"):
            node.weight.fill_(3)
    report = loihi_fit(snn)
    # Along each axis, 8 places have 3 taps, less the two in the padding.
    assert [(x.kind, x.neurons, x.synapses, x.fan_in, x.stored_weights) for x in report.layers] == [
        ("Conv", 0, 4 * 22**2, 9, 4 * 9),
        ("CodeNeurons", 256, 0, 0, 0),
        ("FirstSpike", 64, 4 * 64, 4, 0),
        ("Sparse", 0, 640, 64, 640),
        ("CodeNeurons", 10, 0, 0, 0),
    ]
    assert report.layers[0].input_bits == (9 * 3).bit_length() + 1


def test_cores_follow_from_the_neurons_and_the_memory_that_a_core_has():
    wide = nn.Sequential(InputQuantizer((64, 128, 128), 15), QuantizedConv2d(64, 64, 3, padding=1))
    report = loihi_fit(to_snn(freeze(wide)))
    assert report.synapses > 500_000_000 and report.stored_weights <= 64 * 64 * 9
    assert (report.cores, report.chips) == (64 * 128 * 128 // 8192, 1)
    dense = nn.Sequential(InputQuantizer((2000,), 15), QuantizedLinear(2000, 1000))
    # A neuron takes a byte a weight, and five registers of three bytes.
    assert loihi_fit(to_snn(freeze(dense))).cores == math.ceil(1000 / (192 * 1024 // 2015))
    assert "Loihi 2 (2021): 128 cores a chip, 192 KB a core" in str(report)


@pytest.mark.parametrize("input_window", [15, 63])
def test_the_latency_is_that_of_the_energy_report(input_window):
    x = torch.rand(8, 1, 8, 8)
    cnn = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(18, 3)
    )
    report = loihi_fit(freeze(quantize(cnn, [x], 15, input_window=input_window)))
    assert (report.latency_steps, report.steps_per_sample) == (input_window + 15, input_window)
    vit = trained_on_noise(lapis_vit("tiny", image_size=4, channels=1, classes=10), 1, 4, 4)
    assert loihi_fit(vit).latency_steps == energy.estimate(vit, firing_rate=0.5).latency_steps


def test_the_widths_seen_are_those_of_the_networks_own_sums(snn):
    x = digits(30)[0]
    values = {node.name: value.long() for node, value in snn.trace(x)}
    *_, pooled, head, _ = snn
    steps = [(values[pooled.name] == t).long() @ head.weight.long().T for t in range(15)]
    report = loihi_fit(snn, x.split(7))
    *_, synapses, neurons = report.layers
    assert synapses.seen_input_bits == int(torch.stack(steps).abs().max()).bit_length() + 1
    assert neurons.seen_state_bits == int(values[head.name].abs().max()).bit_length() + 1
    assert report.seen_samples == 30
    assert f"{neurons.state_bits} ({neurons.seen_state_bits})" in str(report)


def test_no_width_seen_in_a_transformer_passes_its_worst_case():
    vit = trained_on_noise(lapis_vit("tiny", image_size=4, channels=1, classes=10), 1, 4, 4)
    for fit in loihi_fit(vit, [torch.rand(4, 1, 4, 4)]).layers:
        assert (fit.seen_input_bits or 0) <= (fit.input_bits or 0)
        assert (fit.seen_state_bits or 0) <= (fit.state_bits or 0)
        assert fit.seen_state_bits or not fit.kind.endswith("Neurons")


def test_a_threshold_past_the_registers_is_reported_and_refused(snn, refused):
    snn["3"].threshold.fill_(2**23)
    assert not loihi_fit(snn).fits
    refused(snn, "3: its threshold reaches 8,388,608, past the chip's 24 bits")


def test_sums_that_could_overflow_the_simulator_are_refused(snn, refused):
    snn["6"].gain.fill_(2**20)
    refused(snn, r"logits: its sums can take \d+ bits, and the process has 32")


def test_an_all_zero_layer_is_refused(snn, refused):
    snn["6"].weight.zero_()
    refused(snn, "6: all its weights are zero")


def test_a_node_without_a_process_is_refused_by_name(refused):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    snn = to_snn(freeze(quantize(model, [torch.randn(64, 4)], window=31)))
    refused(snn, "1.codes: there is no Lava process for Ladder")


@pytest.mark.parametrize("score", ["uncert", "attention"])
@pytest.mark.parametrize(("mode", "restore"), [("prune", True), ("prune", False), ("merge", False)])
def test_a_pruned_network_is_sized_but_not_exported(refused, mode, restore, score):
    snn = trained_on_noise(lapis_vit("tiny", image_size=4, channels=1, classes=10), 1, 4, 4)
    whole, x = loihi_fit(snn), torch.rand(2, 1, 4, 4)
    apply_uncert(snn, keep=0.5, mode=mode, restore=restore, score=score)
    fewer = loihi_fit(snn, [x])
    name = "blocks.1.mlp.hidden_codes"
    before, after = (next(x for x in y.layers if x.name == name) for y in (whole, fewer))
    assert after.neurons == before.neurons / 2 and after.seen_state_bits
    assert whole.fits and all("no Lava process" in problem for problem in fewer.problems)
    refused(snn, "uncert.select: there is no Lava process for Select")


def test_spikes_that_must_wait_longer_than_the_chip_can_delay_are_refused(refused):
    qnn = lapis_vit("tiny", image_size=4, channels=1, classes=10, window=63)
    refused(trained_on_noise(qnn, 1, 4, 4), r"blocks.0.attention.v: its spikes must wait 63 steps")


def trained_on_noise(qnn, *shape):
    qnn(torch.rand(16, *shape))
    return to_snn(freeze(qnn))


@pytest.mark.parametrize("model", [small_cnn(), nn.Linear(2, 2)], ids=["QNN", "float"])
def test_a_network_that_is_not_converted_yet_gets_the_way_there(refused, model):
    refused(model, r"to_snn\(freeze\(qnn\)\)")


def test_a_refusal_keeps_the_file_that_was_there(tmp_path):
    (tmp_path / "net.h5").write_text("before")
    with pytest.raises(ValueError, match="threshold"):
        export_lava(checkpoint(threshold=2**17), tmp_path / "net.h5")
    assert (tmp_path / "net.h5").read_text() == "before"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lava-dl installs here")
def test_on_a_newer_python_all_that_needs_lava_gives_the_commands(snn, tmp_path):
    commands = r"(?s)Python 3\.10 only.*python3\.10 -m venv.*pip install \"lapis-snn\[lava\]\""
    with pytest.raises(ImportError, match=commands):
        import lapis_snn.neurons.lava  # noqa: F401
    with pytest.raises(ImportError, match=commands):
        export_lava(snn, tmp_path / "net.h5", verify_on=[torch.rand(1, 1, 8, 8)])
    assert list(tmp_path.iterdir()) == []
    export_lava(snn, tmp_path / "net.h5")
    with pytest.raises(ImportError, match=commands):
        load_lava(tmp_path / "net.h5")


def test_importing_the_converters_loads_no_exporter_library():
    names = "{'lava', 'h5py', 'nir', 'snntorch', 'spikingjelly', 'scipy'}"
    script = f"import sys, lapis_snn.converters; sys.exit(sorted({names} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def export(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda line: (main(["export", *line.split()]), *capsys.readouterr())


def test_the_command_converts_a_saved_qnn_and_reports_in_json(export, tmp_path):
    save(lapis_vit("tiny", image_size=4, channels=1, classes=10), "qnn.safetensors")
    status, out, _ = export("qnn.safetensors --to lava --out net.h5 --json")
    figures = json.loads(out)
    assert (status, figures["fits"], figures["out"]) == (0, True, "net.h5")
    with h5py.File("net.h5") as file:
        assert len(file["process"]) == len(figures["layers"])


def test_a_dry_run_prints_the_table_and_fails_if_the_network_does_not_fit(export, tmp_path):
    torch.save(checkpoint(threshold=2**17), "net.pt")
    status, out, _ = export("net.pt --to lava --out net.h5 --dry-run")
    assert status == 1
    assert "fan-in" in out
    assert "does not fit: blocks.0: its threshold" in out
    assert not (tmp_path / "net.h5").exists()


def test_the_command_writes_a_checkpoint_as_nir(export):
    nir = need("nir")
    torch.save(checkpoint(), "net.pt")
    assert export("net.pt --to nir --out net.nir")[0] == 0
    assert sum(isinstance(x, nir.CubaLIF) for x in nir.read("net.nir").nodes.values()) == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("snn.safetensors --to nir --out out", "NIR has no such neuron"),
        ("snn.safetensors --to lava --out snn.safetensors", "is also the input"),
        ("snn.safetensors --to lava --out out --data digits", "add --verify"),
        ("snn.safetensors --to nir --out out --verify", "need --to lava"),
        ("net.pt --to lava --out out --verify", "name it with --inputs"),
        ("net.pt --to lava --out out --verify --inputs snn.safetensors", "numpy.save"),
        ("module.pt --to lava --out out", "not a checkpoint of tensors alone"),
        ("absent.pt --to lava --out out", "absent.pt"),
    ],
)
def test_the_command_explains_a_mistake_and_writes_nothing(export, snn, tmp_path, line, message):
    save(snn, "snn.safetensors")
    torch.save(checkpoint(), "net.pt")
    torch.save(nn.Linear(2, 2), "module.pt")
    status, _, error = export(line)
    assert status == 1
    assert message in error
    assert not (tmp_path / "out").exists()
