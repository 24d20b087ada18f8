"""Signed codes and dead zones, from `quantize` to every tool that takes its result."""

import pytest
import torch
from torch import nn

from lapis_snn import energy, faults, load, save
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.functional import decode_ttfs, encode_ttfs
from lapis_snn.graph import network as frozen_network
from lapis_snn.nn import Quantizer
from tests.core.networks import ClassTokenTransformer
from tests.support import outputs


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(2, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.GroupNorm(2, 16), nn.SiLU()),
        *(nn.Conv2d(16, 16, 1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 5)),
    )


def mlp():
    return nn.Sequential(nn.Linear(12, 96), nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 20))


NETWORKS = {"cnn": (cnn, (2, 8, 8)), "mlp": (mlp, (12,)), "vit": (ClassTokenTransformer, (9, 6))}


def made(name, **options):
    make, shape = NETWORKS[name]
    model, x = make().eval(), torch.randn(256, *shape)
    return model, quantize(model, [x], 31, input_window=31, **options), x


def test_a_signed_code_is_one_spike_of_its_sign():
    z = torch.tensor([3, -3, 0, -1, 2])
    spikes = encode_ttfs(z, 3, signed=True)
    assert spikes.tolist() == [[1, -1, 0, 0, 0], [0, 0, 0, 0, 1], [0, 0, 0, -1, 0]]
    assert torch.equal(decode_ttfs(spikes, signed=True), z)


def test_a_channels_usual_value_is_silent_and_the_others_fire_on_their_side():
    model = nn.Sequential(nn.Linear(3, 4))
    usual = torch.tensor([-5.0, 0.0, 40.0])
    x = usual + torch.randn(999, 3) * (torch.rand(999, 3) < 0.3)
    spikes = to_snn(freeze(quantize(model, [x], 15, input_window=15))).record(x)["input"]
    assert spikes.shape == (15, 999, 3) and spikes.abs().sum(0).max() == 1
    assert not spikes[:, x == usual].any()
    far = (x - usual).abs() > 0.5
    assert torch.equal(spikes.sum(0)[far], (x - usual).sign()[far])


def test_a_signed_window_is_as_precise_as_an_unsigned_one_twice_as_long():
    model, x = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), torch.randn(2048, 32)
    signed, long, short = (
        compare(model, quantize(model, [x], window, input_window=None, signed=signed), [x]).error
        for window, signed in ((7, True), (14, False), (7, False))
    )
    assert signed < 1.1 * long < 0.75 * short


def test_relus_inputs_without_a_sign_and_long_windows_stay_unsigned():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    for window, of_tanh in ((127, True), (128, False)):
        qnn = quantize(model, [torch.rand(64, 4)], window, input_window=15)
        assert [qnn[x].signed for x in ("input", "1", "3.codes")] == [False, False, of_tanh]


def test_a_dead_zone_silences_small_codes_and_leaves_the_rest_and_the_gradient():
    codes = Quantizer(4, zero_point=3, channels=(2,), signed=True)
    codes.set_grid(torch.ones(2), torch.tensor([3, 3]))
    codes.set_dead_zone(torch.tensor([1, 2]), spared_tokens=1)
    x = torch.tensor([2.0, -2.0, -1.0, 0.0, 2.0, 3.0, 4.0]).view(1, -1, 1).repeat(1, 1, 2)
    y = codes(x.requires_grad_())
    assert y[0].T.tolist() == [[2, -2, -1, 1, 1, 3, 4], [2, -2, 1, 1, 1, 1, 4]]
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_the_asked_share_of_synapses_gets_no_spike_on_other_samples(name, tmp_path):
    model, qnn, x = made(name, sparsity=0.6)
    save(qnn, tmp_path / "qnn")
    assert torch.equal(load(tmp_path / "qnn")(x), qnn(x))
    integer_net, unseen = freeze(qnn), torch.randn_like(x)
    save(to_snn(integer_net), tmp_path / "snn")
    snn = load(tmp_path / "snn")
    dense = [x for x in energy.estimate(snn, [unseen]).layers.values() if x.dense_macs]
    additions = sum(x.operations.get("synaptic", 0) for x in dense)
    # Padding and weights of zero save some more.
    assert 0.25 < additions / sum(x.dense_macs for x in dense) < 0.41
    assert compare(qnn, integer_net, [unseen]).error < compare(model, qnn, [unseen]).error / 2
    for snn.event_driven in (True, False):
        assert verify(integer_net, snn, [unseen[:8]])


def test_silence_goes_where_it_does_least_harm():
    model, x = nn.Sequential(nn.Linear(40, 30)), torch.randn(1024, 40)
    with torch.no_grad():
        model[0].weight[:, :20] /= 100
    qnn = quantize(model, [x], 31, sparsity=0.5)
    # Half of the inputs hardly matter. Silencing the smaller half of all values would lose 27%.
    silent = (qnn["input"](x) == qnn["input"].centre).float()
    assert silent[:, :20].mean() > 0.9 and silent[:, 20:].mean() < 0.1
    assert (qnn(x) - model(x)).norm() < 0.06 * (model(x) - model[0].bias).norm()


def test_biases_make_up_for_the_mean_that_silence_loses():
    model, x = nn.Sequential(nn.Linear(16, 4)), torch.rand(4096, 16)
    with torch.no_grad():
        model[0].weight.abs_()
    qnn = quantize(model, [x], 31, sparsity=0.3)
    # Without it each mean would fall by 0.3 * 0.15 for each unit of weight, which is about 0.09.
    assert (qnn(x) - model(x)).mean(0).abs().max() < 0.005


def test_the_class_token_keeps_its_small_codes_also_when_queries_run_in_pieces(monkeypatch):
    _, qnn, x = made("vit", sparsity=0.6)
    codes = [y.module for y in qnn.layers if hasattr(y.module, "dead_zone")][-3]
    assert codes.spared_tokens == 1 and codes.dead_zone.any()
    integer_net = freeze(qnn)
    whole = integer_net(x)
    monkeypatch.setattr(frozen_network, "_PAIRS_AT_ONCE", 1)
    monkeypatch.setattr(frozen_network, "_FEWEST_QUERIES", 3)
    assert torch.equal(integer_net(x), whole) and torch.equal(to_snn(integer_net)(x), whole)


def test_copies_of_q_and_k_cost_no_synapses():
    model, x = ClassTokenTransformer().eval(), torch.randn(64, 9, 6)
    counts = set()
    for options in ({"attention_width": 1}, {"attention_width": 8}, {"attention": "dot"}):
        network = freeze(quantize(model, [x], 31, **options))
        weights = sum(node.weight.numel() for node in network if node.role == "linear")
        counts.add((weights, energy.estimate(network, [x]).total.dense_macs))
    assert len(counts) == 1


def test_a_weight_of_zero_is_no_synapse():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.ReLU(), nn.Linear(12, 5))
    network, x = freeze(quantize(model, [torch.rand(32, 2, 3, 3)], 15)), torch.ones(1, 2, 3, 3)
    network["0"].weight.fill_(1)[0, 1] = 0
    network["3"].weight.fill_(1)[:2] = 0
    fired = outputs(network, x)["2"].count_nonzero()
    layers = energy.estimate(network, [x]).layers
    assert layers["0"].operations["synaptic"] == 4 * (24 - 4)
    assert layers["3"].operations["synaptic"] == 3 * fired > 0


def test_a_lost_spike_gives_the_centre_and_a_moved_one_keeps_its_line():
    _, qnn, x = made("mlp")
    integer_net = freeze(qnn)
    before = outputs(integer_net, x)["input"].long() - 31
    with faults.inject(integer_net, drop=1.0):
        assert outputs(integer_net, x)["input"].eq(31).all()
    with faults.inject(qnn, drop=1.0):
        torch.testing.assert_close(qnn["input"](x), qnn["input"].centre.expand_as(x))
    with faults.inject(integer_net, jitter=1.0):
        after, logits = outputs(integer_net, x)["input"].long() - 31, integer_net(x)
    assert (after * before >= 0).all() and not after[before == 0].any()
    assert (after - before)[(before != 0) & (before.abs() < 31)].abs().eq(1).all()
    snn = to_snn(integer_net)
    with faults.inject(snn, jitter=1.0):
        snn(x)
        assert torch.equal(snn(x), logits)


@pytest.mark.parametrize("sparsity", [-0.1, 1, 55, float("nan"), "0.5", True])
def test_a_sparsity_that_is_no_share_is_refused(sparsity):
    with pytest.raises(ValueError, match="55% is 0"):
        quantize(mlp(), [], sparsity=sparsity)


def test_a_sparsity_out_of_reach_says_what_was_reached():
    with pytest.raises(ValueError, match=r"out of this network's reach.* it has 0\.[89]\d\d"):
        made("vit", sparsity=0.999)


def test_a_sparsity_that_ruins_the_model_warns():
    with pytest.warns(UserWarning, match="sparsity=0"):
        made("mlp", sparsity=0.97)


@pytest.mark.filterwarnings("ignore:quantize lost much")
def test_tokens_behind_a_models_own_staircase_can_be_made_sparse():
    class Rounding(nn.Module):
        def forward(self, x):
            return (4 * x).round().clamp(-8, 8) / 4

    model = nn.Sequential(nn.Linear(6, 16), Rounding(), nn.Linear(16, 32))
    x = torch.randn(64, 5, 6)
    total = energy.estimate(freeze(quantize(model, [x], 31, sparsity=0.5)), [x]).total
    # All its channels share one dead zone, so it overshoots.
    assert 0.3 < total.operations["synaptic"] / total.dense_macs < 0.51
