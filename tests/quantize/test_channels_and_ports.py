"""A scale for each channel, a window for each layer, and several inputs and outputs."""

from typing import NamedTuple

import pytest
import torch
from torch import nn

from lapis_snn import energy, graph, load, save
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.converters.passes.sample import keep_samples
from lapis_snn.nn import QuantizedLinear, Quantizer
from tests.quantize.support import Apply, TwoWays, assert_converts, relative_error


@torch.no_grad()
def test_a_faint_channel_is_rounded_as_finely_as_a_strong_one():
    sizes = torch.logspace(-3, 3, 8).view(8, 1, 1)
    model, x = nn.Conv2d(8, 4, 3, padding=1), torch.randn(64, 8, 5, 5) * sizes
    model.weight /= sizes
    # Rounding 6 deviations to 16 levels leaves 0.4 / sqrt(12) = 12% of one.
    assert relative_error(freeze(quantize(model, [x]))(x), model(x)) < 0.15


def test_a_channel_that_calibration_never_saw_wake_is_not_clipped():
    x = torch.rand(256, 8)
    x[:, 3] = 0
    qnn, woken = quantize(nn.ReLU(), [x], 63), torch.full((1, 8), 0.8)
    assert (qnn(woken) - woken).abs().max() < 0.02


@torch.no_grad()
def test_one_odd_sample_does_not_spoil_the_others():
    model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))
    x = torch.randn(33, 2, 12, 12)
    usual = relative_error(quantize(model, [x], 63)(x[1:]), model(x[1:]))
    x[0] *= 100
    assert relative_error(quantize(model, [x], 63)(x[1:]), model(x[1:])) < 3 * usual


@pytest.mark.parametrize("bits", [4, 6, 8])
@torch.no_grad()
def test_freezing_keeps_every_integer_weight_that_calibration_chose(bits):
    def forward(model, x):
        stream = model.first(x)
        return stream + model.second(stream.relu())

    model = Apply(forward, first=nn.Linear(12, 12), second=nn.Linear(12, 12))
    qnn = quantize(model, [torch.randn(200, 12) * torch.rand(12)], 63, bits)
    for name, source in (("first", "input"), ("second", "relu")):
        worth = qnn[name].rounded_weight() * qnn[source].grid[0]
        levels = worth / worth.abs().amax(1, keepdim=True) * (2 ** (bits - 1) - 1)
        torch.testing.assert_close(freeze(qnn)[name].weight.float(), levels, rtol=0, atol=1e-3)


@torch.no_grad()
def test_weights_are_rounded_so_that_their_errors_cancel_on_correlated_inputs():
    model, mixing = nn.Linear(64, 32), torch.randn(8, 64)
    seen, unseen = (torch.randn(2000, 8) @ mixing + 0.1 * torch.randn(2000, 64)).split(1000)
    nearest = QuantizedLinear(64, 32, weight_bits=5)
    nearest.load_state_dict(model.state_dict())
    found = relative_error(quantize(model, [seen], 255, 5)(unseen), model(unseen))
    assert found < 0.7 * relative_error(nearest(unseen), model(unseen))


@pytest.mark.filterwarnings("ignore:quantize lost much")
@torch.no_grad()
def test_a_residual_stream_is_rounded_only_where_synapses_read_it():
    def forward(model, x):
        stream = model.first(x).relu()
        for block in model.blocks:
            stream = (stream + 0.01 * block(stream)).relu()
        return stream + model.blocks[0](stream) / 100

    blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    model, x = Apply(forward, first=nn.Linear(8, 8), blocks=blocks), torch.randn(200, 8)
    integer_net = freeze(quantize(model, [x], window=3, input_window=255))
    assert sum(isinstance(node, graph.Rectify) for node in integer_net) == 5
    assert relative_error(integer_net(x), model(x)) < 0.03
    assert verify(integer_net, to_snn(integer_net), [x])


def test_each_layer_has_its_own_window_and_the_latency_is_their_sum():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    model.extend([Quantizer(9), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)])
    x = torch.randn(64, 4)
    integer_net = freeze(quantize(model, [x], 31, input_window=100, layer_windows={"3": 20}))
    snn = to_snn(integer_net)
    windows = {name: len(spikes) for name, spikes in snn.record(x).items()}
    assert windows == {"input": 100, "1": 31, "3": 20, "5": 9, "7": 31}
    assert (snn.window, snn.input_window) == (31, 100)
    assert energy.estimate(snn, [x]).latency_steps == 191
    assert verify(integer_net, snn, [x])
    with pytest.raises(
        ValueError, match=r"names '2', which is no layer of neurons; .* input, 1, 3"
    ):
        quantize(model, [x], layer_windows={"2": 20})


def test_layers_that_are_quantised_already_keep_their_bits():
    model = nn.Sequential(QuantizedLinear(8, 8, weight_bits=3), nn.ReLU(), nn.Linear(8, 2))
    integer_net = freeze(quantize(model, [torch.randn(64, 8)], 63))
    assert [integer_net[name].weight.abs().max() for name in "02"] == [3, 127]
    rounded = model[0].rounded_weight()
    trained = (3 * rounded / rounded.abs().amax(1, keepdim=True)).round()
    assert integer_net["0"].weight.tolist() == trained.tolist()


@torch.no_grad()
def test_several_inputs_and_outputs_come_back_as_the_model_packs_them(tmp_path):
    model, batch = TwoWays(), TwoWays.batch(64)
    qnn = quantize(model, [(batch, "labels")], 255)
    integer_net, expected = freeze(qnn), model(**batch)
    for network in (qnn, integer_net, to_snn(integer_net)):
        save(network, tmp_path / "network")
        opened = load(tmp_path / "network")
        for found in (opened(**batch), opened(batch), opened(*batch.values())):
            assert list(found) == ["logits", "parts"]
            assert type(found["parts"]) is tuple
            torch.testing.assert_close(found, expected, rtol=0, atol=0.04)
    assert verify(integer_net, to_snn(integer_net), [batch]).samples == 64
    assert compare(model, integer_net, [batch]).layers.keys() >= {"image", "extra"}
    assert energy.estimate(integer_net, [batch]).layers["extra"].neurons == 3
    for wrong in ({"image": batch["image"]}, batch | {"other": batch["extra"]}, batch["image"]):
        with pytest.raises(ValueError, match="takes the inputs image, extra"):
            integer_net(wrong)
    with pytest.raises(ValueError, match="as many samples"):
        integer_net(batch | {"extra": batch["extra"][:1]})


def test_a_nan_in_one_input_spoils_every_result_of_that_sample():
    batch = TwoWays.batch(32)
    integer_net = freeze(quantize(TwoWays(), [batch], 63))
    batch["extra"][1, 0] = torch.nan
    assert integer_net(batch)["parts"][0].flatten(1).isnan().all(1).nonzero().tolist() == [[1]]


class Pair(NamedTuple):
    total: torch.Tensor
    difference: torch.Tensor


def test_the_parts_of_a_tuple_are_told_apart_and_a_named_tuple_keeps_its_names():
    def halves(x):
        a, b = x.chunk(2, 1)
        return Pair(a + b, a - b)

    x = torch.randn(64, 6)
    found = freeze(quantize(Apply(halves), [x], 255))(x)
    assert relative_error(found.difference, x[:, :3] - x[:, 3:]) < 0.02
    assert_converts(Apply(lambda m, x: m.inner(x).total, inner=Apply(halves)), x)


def test_an_input_that_nothing_reads_is_still_accepted():
    class Ignoring(nn.Module):
        def forward(self, unused, x):
            return x.relu()

    batch = {"unused": torch.randn(32, 2), "x": torch.randn(32, 5)}
    found = freeze(quantize(Ignoring(), [batch], 255))(**batch)
    assert relative_error(found, batch["x"].relu()) < 0.02


def test_calibration_keeps_a_bounded_sample_of_endless_batches():
    numbers = torch.arange(10_000.0)[:, None]
    kept = keep_samples(numbers.split(7), 100)
    assert torch.equal(kept, keep_samples([numbers], 100))
    assert kept.histc(10, 0, 10_000).tolist() == pytest.approx([10] * 10, abs=4)
    assert (kept % 2).mean().item() == pytest.approx(0.5, abs=0.1)


def test_a_default_device_changes_nothing():
    model, x = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.MaxPool1d(2)), torch.randn(32, 2, 8)
    expected = freeze(quantize(model, [x], 63))
    with torch.device("meta"):
        found = freeze(quantize(model, [x], 63))
        spent = energy.estimate(found, [x]).total.picojoules
    assert torch.equal(found(x), expected(x))
    assert spent == energy.estimate(expected, [x]).total.picojoules
