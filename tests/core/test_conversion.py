import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import prune

from lapis_snn import functional as F
from lapis_snn import graph, nn, plot
from lapis_snn.converters import freeze, quantize, to_snn, verify
from tests.core.networks import as_if_trained, samples, small_vit


@pytest.fixture
def qnn():
    return small_vit()


@pytest.fixture
def integer_net(qnn):
    return freeze(qnn)


@pytest.fixture
def snn(integer_net):
    return to_snn(integer_net)


@pytest.fixture
def x(qnn):
    return samples(qnn, 6)


@settings(max_examples=20)
@given(
    window=st.sampled_from([1, 2, 3, 7, 15, 20, 63, 255]),
    weight_bits=st.integers(2, 8),
    normalize=st.sampled_from(["pow2", "exact"]),
    heads=st.sampled_from([1, 2, 3]),
    image_size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    stage_depth=st.integers(0, 2),
    halvings=st.integers(1, 2),
    head=st.sampled_from(["linear", "laplex"]),
)
def test_the_snn_equals_the_integer_network_in_any_model(**plan):
    torch.manual_seed(0)
    qnn = small_vit(**plan)
    if plan["head"] == "laplex":
        # It trains unrounded, so `freeze` would rightly refuse what two bits make of it.
        qnn.head.weight_bits = max(4, plan["weight_bits"])
    integer_net, x = freeze(qnn), samples(qnn, 3)
    snn = to_snn(integer_net)
    for snn.event_driven in (True, False):
        assert verify(integer_net, snn, [x]).mismatches == 0
        assert torch.equal(snn(x), integer_net(x))
    for node, value in integer_net.trace(x):
        assert value.shape[1:] == node.shape
        assert node.kind == "real" or value.abs().max() <= node.bound


@pytest.mark.parametrize("head", ["linear", "laplex"])
@pytest.mark.parametrize("weight_bits", [2, 4, 8])
def test_the_integer_network_stays_close_to_its_qnn(weight_bits, head):
    # A long window, and no power of two to flip, leave only the error of freezing itself.
    bits = 8 if head == "laplex" else weight_bits
    qnn = small_vit(window=255, normalize="exact", weight_bits=bits, head=head)
    x = samples(qnn, 64)
    expected = qnn(x)
    assert (freeze(qnn)(x) - expected).std() < 0.05 * (expected - expected.mean(0)).std()


@pytest.mark.parametrize("bits", [2, 5, 8])
def test_weights_keep_to_the_bits_asked_for(qnn, bits):
    layers = [x for x in freeze(qnn, weight_bits=bits) if isinstance(x, graph.Linear | graph.Conv)]
    assert {layer.weight.abs().max().item().bit_length() + 1 for layer in layers} == {bits}


def test_at_eight_bits_every_gain_is_a_shift(integer_net):
    gains = torch.cat([x.flatten() for key, x in integer_net.named_buffers() if "gain" in key])
    assert ((gains > 0) & (gains & (gains - 1) == 0)).all()
    assert not any(x.is_floating_point() for x in integer_net.state_dict().values())


def test_each_neuron_fires_at_most_once_and_at_its_code(integer_net, snn, x):
    codes = {node.name: value for node, value in integer_net.trace(x)}
    recorded = snn.record(x)
    assert {"input", "blocks.1.attention.q", "blocks.1.attention.mixed"} <= recorded.keys()
    for name, spikes in recorded.items():
        assert spikes.shape[:2] == (15, 6)
        assert spikes.sum(0).max() == 1
        assert torch.equal(F.decode_ttfs(spikes), codes[name].long())


def test_the_snn_never_runs_a_node_on_codes(integer_net, snn, x, monkeypatch):
    expected = integer_net(x)
    for node_type in (graph.Linear, graph.Conv, graph.Fire, graph.Affinity, graph.Attend):
        monkeypatch.setattr(node_type, "on_codes", None)
    assert torch.equal(snn(x), expected)


def test_a_block_takes_six_windows(snn):
    windows = snn.schedule()
    parts = ["attention.input_codes", "attention.k", "attention.v", "attention.mixed"]
    parts += ["mlp.input_codes", "mlp.hidden_codes"]
    assert [windows[f"blocks.1.{part}"] for part in parts] == [8, 9, 10, 11, 12, 13]


@pytest.mark.parametrize(
    ("layer", "field"),
    [
        ("blocks.0.mlp.hidden_codes", "threshold"),
        ("blocks.1.attention.affinity", "octaves"),
        ("head", "bias"),
    ],
)
def test_verify_names_the_first_layer_that_differs(integer_net, snn, x, layer, field):
    getattr(snn[layer], field).mul_(2)
    found = verify(integer_net, snn, [(x[:2], "labels"), (x[2:], "labels")])
    assert (found.first_layer, found.samples) == (layer, 6)
    assert found.mismatches > 0
    assert not found


def test_verify_refuses_to_pass_on_nothing(qnn, integer_net, snn, x):
    with pytest.raises(ValueError, match="no sample"):
        verify(integer_net, snn, iter([]))
    with pytest.raises(ValueError, match="in that order"):
        verify(snn, snn, [x])
    with pytest.raises(ValueError, match="different layers"):
        verify(freeze(small_vit(blocks=1)), snn, [x])
    with pytest.raises(ValueError, match="NaN"):
        verify(integer_net, snn, [x * torch.nan])


def test_freezing_leaves_a_training_model_as_it_was(qnn, integer_net, x):
    before = copy.deepcopy(qnn.state_dict())
    assert torch.equal(freeze(qnn.train())(x), integer_net(x))
    assert qnn.training
    torch.testing.assert_close(qnn.state_dict(), before, rtol=0, atol=0)


def test_no_way_of_calling_changes_a_frozen_result(integer_net, snn, x, monkeypatch):
    x = x.half().float()
    expected = integer_net(x)
    for network in (integer_net, snn):
        assert network(x[:0]).shape == (0, 4)
        assert torch.equal(network(x.mT.contiguous().mT), expected)
        assert torch.equal(network(x.double().requires_grad_()), expected)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(network(x), expected)
        assert torch.equal(network.half()(x.half()), expected)
        monkeypatch.setattr(graph.network, "_VALUES_AT_ONCE", 1)
        assert torch.equal(network(x), expected)


def test_a_nan_pixel_gives_nan_logits_for_its_sample_only(integer_net, snn, x):
    x[1, 0, 0, 0] = torch.nan
    for network in (integer_net, snn):
        assert network(x[:3]).isnan().tolist() == [[False] * 4, [True] * 4, [False] * 4]


@pytest.mark.parametrize(
    "part", ["head.weight", "blocks.0.attention.log_tau", "output_codes.log_step"]
)
def test_a_diverged_model_is_not_frozen(qnn, part):
    qnn.get_parameter(part).data.view(-1)[0] = torch.nan
    with pytest.raises(ValueError, match=f"cannot freeze {part.rsplit('.', 1)[0]}"):
        freeze(qnn)


def test_a_model_of_our_layers_freezes_with_cross_attention():
    class Crossed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.input = nn.InputQuantizer([5, 8], window=255)
            self.memory = nn.QuantizedLinear(8, 8)
            self.attention = nn.LapisAttention(8, 2, window=255, normalize="exact")

        def forward(self, x):
            x = self.input(x)
            return x + self.attention(x, context=self.memory(x))

    qnn = as_if_trained(Crossed())
    integer_net, x = freeze(qnn), samples(qnn, 20)
    assert (integer_net(x) - qnn(x)).std() < 0.03
    assert verify(integer_net, to_snn(integer_net), [x])


def test_a_step_out_of_order_says_what_to_call(qnn, integer_net):
    with pytest.raises(ValueError, match="quantize"):
        freeze(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="frozen already"):
        freeze(integer_net)
    with pytest.raises(ValueError, match=r"to_snn\(freeze\(qnn\)\)"):
        to_snn(qnn)


def test_only_spikes_are_drawn_as_spikes(qnn, snn, x):
    with pytest.raises(ValueError, match=r"to_snn\(freeze"):
        plot.spikes_and_attention(qnn, x[0])
    with pytest.raises(ValueError, match="without NaN"):
        plot.spikes_and_attention(snn, x[0] * torch.nan)


@pytest.mark.parametrize(
    ("part", "name"), [("head", "head"), ("blocks.1.attention.output.norm", "blocks.1.attention")]
)
def test_a_hook_may_watch_a_layer_but_not_change_it(qnn, integer_net, x, part, name):
    qnn.get_submodule(part).register_forward_hook(lambda *_: None)
    assert torch.equal(freeze(qnn)(x), integer_net(x))
    qnn.get_submodule(part).register_forward_hook(lambda module, inputs, output: -output)
    with pytest.raises(ValueError, match=f"hook on {name} changes"):
        freeze(qnn)


def test_a_hook_on_a_whole_quantized_network_is_not_dropped():
    qnn = quantize(torch.nn.Linear(5, 4), [torch.randn(8, 5)])
    qnn.register_forward_pre_hook(lambda module, inputs: inputs[0] / 2)
    with pytest.raises(ValueError, match="hook on the network"):
        freeze(qnn)


def test_a_pruned_layer_freezes_with_its_latest_weights(x):
    for qnn, name in ((small_vit(), "head"), (quantize(torch.nn.Conv2d(2, 4, 3), [x]), "steps.1")):
        layer = prune.l1_unstructured(qnn.get_submodule(name), "weight", 0.5)
        layer.weight_orig.data.neg_()
        masked = freeze(qnn)
        prune.remove(layer, "weight")
        assert torch.equal(masked(x), freeze(qnn)(x))


def test_a_wrapped_qnn_freezes_as_itself(qnn, integer_net):
    qnn.class_names = list("abcd")
    frozen = freeze(torch.nn.DataParallel(qnn))
    assert frozen.class_names == list("abcd")
    assert [node.name for node in frozen] == [node.name for node in integer_net]
    with pytest.raises(ValueError, match="got str"):
        freeze("qnn.safetensors")
