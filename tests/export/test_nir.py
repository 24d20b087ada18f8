"""NIR files, checked by snntorch's importer."""

import numpy as np
import pytest
import torch
from torch import nn

from lapis_snn.converters import export_nir, nir_spikes
from lapis_snn.nn import LaplexLinear
from tests.export.networks import (
    STOCK_MODELS,
    checkpoint,
    chip_weights,
    digits,
    for_loihi,
    small_cnn,
    trained_snn,
)
from tests.support import need

nir, snntorch, _ = need("nir"), need("snntorch"), need("nirtorch")
spikingjelly = need("spikingjelly.activation_based.neuron")
layer = need("spikingjelly.activation_based.layer")
ZERO = {"reset_mechanism": "zero", "reset_delay": False}


def leaky(**options):
    return snntorch.Leaky(0.8, 0.4, **{"reset_mechanism": "zero", "init_hidden": True} | options)


def synaptic(**options):
    options = {"reset_mechanism": "zero", "reset_delay": False, "init_hidden": True} | options
    return snntorch.Synaptic(0.6, 0.8, 0.4, **options)


@torch.no_grad()
def imported_spikes(path, inputs):
    network = need("snntorch.import_nir").import_from_nir(nir.read(path))
    return torch.stack([network(step)[0] for step in inputs])


@pytest.mark.parametrize(
    "neuron",
    [
        leaky,
        synaptic,
        lambda: spikingjelly.LIFNode(tau=3.0, v_threshold=0.12),
        lambda: spikingjelly.LIFNode(tau=3.0, v_threshold=0.4, decay_input=False),
    ],
    ids=["Leaky", "Synaptic", "LIFNode", "LIFNode without input decay"],
)
def test_snntorch_imports_a_laplex_network_with_the_same_spikes(neuron, tmp_path):
    net = nn.Sequential(
        nn.Flatten(),
        LaplexLinear(30, 20),
        neuron(),
        nn.Dropout(),
        nn.Linear(20, 8, False),
        neuron(),
    ).eval()
    inputs = (torch.rand(25, 6, 30) < 0.4).float()
    export_nir(net, tmp_path / "net.nir")
    expected = torch.stack([net(step) for step in inputs])
    assert expected.sum() > 20
    assert torch.equal(imported_spikes(tmp_path / "net.nir", inputs), expected)


def test_snntorch_imports_a_convolutional_network_with_the_same_spikes(tmp_path):
    layers = [nn.Conv2d(2, 3, 3, padding=1), leaky(), nn.AvgPool2d(2), nn.Flatten()]
    net = nn.Sequential(*layers, LaplexLinear(3 * 3 * 4, 5), synaptic())
    inputs = (torch.rand(25, 2, 6, 8) < 0.4).float()
    with pytest.raises(ValueError, match="pass input_shape"):
        export_nir(net, tmp_path / "net.nir")
    export_nir(net, tmp_path / "net.nir", input_shape=(2, 6, 8))
    expected = torch.stack([net(step[None])[0] for step in inputs])
    assert expected.sum() > 10
    # NIR counts axes without a batch, and the importer takes them as they are.
    assert torch.equal(imported_spikes(tmp_path / "net.nir", inputs), expected)


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": (1, 3)},
        {"kernel_size": (5, 1), "stride": (1, 2), "padding": (1, 0)},
        {"kernel_size": (2, 4), "dilation": (2, 1), "stride": 2},
    ],
)
def test_a_kernel_that_is_not_square_keeps_its_shape_and_its_spikes(geometry, tmp_path):
    net = nn.Sequential(nn.Conv2d(1, 2, **geometry), leaky())
    inputs = torch.randn(12, 1, 6, 8)
    export_nir(net, tmp_path / "net.nir", input_shape=(1, 6, 8))
    expected = torch.stack([net(step) for step in inputs])
    (written,) = nir.read(tmp_path / "net.nir").output_type.values()
    assert tuple(written) == expected.shape[1:] and expected.sum() > 5
    assert torch.equal(imported_spikes(tmp_path / "net.nir", inputs), expected)


def test_a_kernel_that_nir_would_misread_is_refused(tmp_path):
    with pytest.raises(ValueError, match="both of its sides odd"):
        export_nir([nn.Conv2d(1, 2, (1, 2))], tmp_path / "net.nir", input_shape=(1, 6, 8))


@pytest.mark.parametrize("shape", [(2, 9), (2, 6, 6)], ids=["Conv1d", "Conv2d"])
@torch.no_grad()
def test_spikingjelly_imports_its_own_layers_and_neurons_with_the_same_spikes(shape, tmp_path):
    kind = f"{len(shape) - 1}d"
    stem = [getattr(layer, f"Conv{kind}")(2, 4, 3, 2), getattr(layer, f"BatchNorm{kind}")(4)]
    for statistic in stem[1].running_mean, stem[1].running_var, *stem[1].parameters():
        statistic.uniform_(0.3, 1)
    net = nn.Sequential(
        *stem,
        spikingjelly.IFNode(),
        layer.Flatten(),
        layer.Dropout(),
        layer.Linear(16, 8),
        spikingjelly.ParametricLIFNode(3.0, v_threshold=0.1),
    ).eval()
    inputs = torch.randn(20, 3, *shape)
    expected = torch.stack([net(step) for step in inputs])
    need("spikingjelly.activation_based.functional").set_step_mode(net, "m")
    export_nir(net, tmp_path / "net.nir", input_shape=shape)
    exchange = need("spikingjelly.activation_based.nir_exchange")
    imported = exchange.import_from_nir(nir.read(tmp_path / "net.nir"), step_mode="m")
    assert expected.sum() > 10
    assert torch.equal(imported(inputs)[0], expected)


def test_snntorch_imports_a_checkpoint_of_blocks_as_cuba_neurons(tmp_path):
    state = checkpoint()
    spikes = inputs = (torch.rand(30, 4, 40) < 0.3).float()
    for index in range(2):
        current = voltage = 0
        weight, fired = chip_weights(state, index).float() / 64, []
        for step in spikes:
            current = current / 2 + step @ weight.T
            voltage = voltage * 0.75 + current
            fired.append((voltage > 1.25).float())
            voltage = voltage * (1 - fired[-1])
        spikes = torch.stack(fired)
    export_nir(state, tmp_path / "net.nir")
    assert spikes.sum() > 20
    assert torch.equal(imported_spikes(tmp_path / "net.nir", inputs), spikes)


def test_delays_and_a_readout_are_written_as_the_nodes_that_nir_has_for_them(tmp_path):
    state = checkpoint()
    state["blocks.0.delay.delay"] = torch.arange(12) + 0.7
    state["blocks.1._extra_state"][2] = 0
    export_nir(state, tmp_path / "net.nir")
    graph = nir.read(tmp_path / "net.nir")
    chain = [graph.nodes[target] for _, target in graph.edges]
    kinds = ["Linear", "CubaLIF", "Delay", "Linear", "CubaLI", "Output"]
    assert [type(node).__name__ for node in chain] == kinds
    assert np.allclose(chain[2].delay / 1e-4, np.arange(12))
    assert np.allclose([chain[4].tau_syn, chain[4].tau_mem], [[2e-4], [4e-4]])


@pytest.mark.parametrize("make", STOCK_MODELS, ids=lambda make: make.__name__)
@torch.no_grad()
def test_both_importers_give_the_logits_of_a_network_for_loihi(make, tmp_path):
    snn, x = for_loihi(make), digits(100)[0]
    export_nir(snn, tmp_path / "net.nir")
    exchange = need("spikingjelly.activation_based.nir_exchange")
    imported = exchange.import_from_nir(nir.read(tmp_path / "net.nir"), step_mode="m")
    spikes, expected = nir_spikes(snn, x), snn(x)
    assert len(expected.unique(dim=0)) > 20
    logits = imported(spikes)[0].cumsum(0).sum(0)
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)
    assert torch.equal(logits.argmax(1), expected.argmax(1))
    logits = imported_spikes(tmp_path / "net.nir", spikes[:, 0]).cumsum(0).sum(0)
    torch.testing.assert_close(logits, expected[0], rtol=0, atol=1e-5)


def test_a_convolution_for_loihi_keeps_its_shared_weights(tmp_path):
    snn = for_loihi(STOCK_MODELS[0])
    nodes = export_nir(snn, tmp_path / "net.nir").nodes
    (written,) = (x for name, x in nodes.items() if name.endswith("inner_1_synapses"))
    assert written.weight.tolist() == snn["inner.0"].weight.tolist()


FEEDBACK = {
    "dense": ((6,), {"linear_features": 6}),
    "one to one": ((6,), {"all_to_all": False, "V": torch.linspace(-1, 1, 6)}),
    "convolution": ((2, 4, 4), {"conv2d_channels": 2, "kernel_size": 3}),
}


@pytest.mark.parametrize("first", [True, False], ids=["first", "behind synapses"])
@pytest.mark.parametrize("kind", FEEDBACK)
@torch.no_grad()
def test_recurrent_leaky_neurons_keep_their_spikes(kind, first, tmp_path):
    shape, options = FEEDBACK[kind]
    before = nn.Identity() if first else nn.Linear(6, 6) if len(shape) == 1 else nn.Conv2d(2, 2, 1)
    net = nn.Sequential(before, snntorch.RLeaky(0.8, init_hidden=True, **options, **ZERO))
    inputs = 2 * torch.randn(30, 3, *shape)
    export_nir(net, tmp_path / "net.nir", input_shape=shape)
    expected = torch.stack([net(step) for step in inputs])
    assert expected.sum() > 20
    assert torch.equal(with_state(tmp_path / "net.nir", inputs), expected)


def with_state(path, inputs):
    network, state, spikes = need("snntorch.import_nir").import_from_nir(nir.read(path)), None, []
    for step in inputs:
        fired, state = network(step, state)
        spikes.append(fired)
    return torch.stack(spikes)


@torch.no_grad()
def test_recurrent_synaptic_neurons_keep_their_spikes_with_the_reset_that_the_warning_gives(
    tmp_path,
):
    linear, neuron = nn.Linear(5, 6), snntorch.RSynaptic(0.6, 0.8, linear_features=6, **ZERO)
    with pytest.warns(UserWarning, match=r"mem = mem \* \(1 - spk\)"):
        export_nir([linear, neuron], tmp_path / "net.nir")
    inputs, expected, (spk, syn, mem) = 2 * torch.randn(30, 3, 5), [], torch.zeros(3, 3, 6)
    for step in inputs:
        spk, syn, mem = neuron(linear(step), spk, syn, mem)
        mem = mem * (1 - spk)
        expected.append(spk)
    assert sum(expected).sum() > 20
    assert torch.equal(with_state(tmp_path / "net.nir", inputs), torch.stack(expected))


def fire_once_networks():
    yield nn.Sequential(nn.Linear(4, 4), need("lapis_snn.neurons.snntorch").TTFSLeaky(0.9)), "1"
    node = need("lapis_snn.neurons.spikingjelly").TTFSLIFNode()
    yield nn.ModuleDict({"inner": nn.Sequential(node)}), "inner.0"
    yield trained_snn(small_cnn(), steps=1), "SpikingNetwork"
    yield small_cnn(), "3"


def test_a_neuron_that_fires_once_is_refused_wherever_it_is(tmp_path):
    for model, name in fire_once_networks():
        with pytest.raises(ValueError, match=f"export {name}: its neurons fire once"):
            export_nir(model, tmp_path / "net.nir")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:nirtorch")
def test_a_subclass_of_leaky_is_refused_though_snntorch_writes_it_as_a_lif(tmp_path):
    class OnceOnly(snntorch.Leaky):
        pass

    neuron = OnceOnly(torch.full((4,), 0.9), torch.ones(4), init_hidden=True)
    net = nn.Sequential(nn.Linear(4, 4), neuron)
    graph = need("snntorch.export_nir").export_to_nir(net, torch.ones(4))
    assert sum(type(node) is nir.LIF for node in graph.nodes.values()) == 1
    with pytest.raises(ValueError, match="1: OnceOnly has no NIR form"):
        export_nir(net, tmp_path / "net.nir")


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: leaky(reset_mechanism="subtract"), 'reset_mechanism="zero"'),
        (lambda: synaptic(reset_delay=True), "reset_delay=False"),
        (lambda: snntorch.RLeaky(0.5, all_to_all=False, reset_mechanism="zero"), "reset_delay"),
        (lambda: snntorch.RLeaky(0.5, linear_features=3, **ZERO), r"takes \[3\], but gets \[4\]"),
        (lambda: snntorch.Synaptic(1.0, 0.5, **ZERO), "give it a small leak"),
        (lambda: nn.BatchNorm1d(4, track_running_stats=False), "running statistics"),
        (lambda: nn.TransformerEncoderLayer(4, 1), "list of its layers in running order"),
        (lambda: spikingjelly.LIFNode(v_reset=None), "v_reset=0.0"),
        (lambda: nn.ReLU(), "ReLU has no NIR form"),
        (lambda: nn.Linear(5, 2), r"it takes \[5\], but gets \[4\]"),
        (lambda: nn.Linear(4, 2).requires_grad_(False).apply(lambda x: x.weight.zero_()), "zero"),
    ],
)
def test_what_nir_cannot_express_is_refused_by_name(layer, message, tmp_path):
    with pytest.raises(ValueError, match=f"export 1: .*{message}"):
        export_nir([nn.Linear(4, 4), layer()], tmp_path / "net.nir")
    assert list(tmp_path.iterdir()) == []
