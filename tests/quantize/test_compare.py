import copy
import warnings

import pytest
import torch
from sklearn.datasets import load_wine
from torch import nn

from lapis_snn.converters import compare, freeze, quantize, to_snn
from lapis_snn.models import lapis_vit
from tests.quantize.support import Apply, relative_error
from tests.support import outputs


@pytest.fixture
def model():
    layers = (layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.ReLU()))
    return nn.Sequential(*layers, nn.Linear(16, 5, bias=False))


@pytest.fixture
def x():
    return torch.randn(300, 16)


@torch.no_grad()
def test_agreement_and_errors_are_those_of_their_definitions(model, x):
    qnn = quantize(model, [x], window=15)
    for network in (qnn, freeze(qnn), to_snn(freeze(qnn))):
        report = compare(model, network, [(x[:100], "labels"), (x[100:], "labels")])
        same = network(x).argmax(1) == model(x).argmax(1)
        assert (report.samples, report.agreement) == (300, pytest.approx(same.float().mean()))
        off = (network(x) - model(x)).norm(dim=0) / (model(x) - model(x).mean(0)).norm(dim=0)
        assert report.error == pytest.approx(off.max().item(), rel=1e-3)
        first = relative_error(outputs(qnn, x)["1"], model[:2](x))
        assert report.layers["1"] == pytest.approx(first, rel=0.02)


def test_the_worst_layer_is_where_the_error_enters_and_not_where_it_is_largest(model, x):
    with pytest.warns(UserWarning, match="lost much"):
        qnn = quantize(model, [x], window=255, layer_windows={"1": 1})
    assert compare(model, freeze(qnn), [x]).worst_layer == "1"
    changed = copy.deepcopy(model)
    changed[2].bias.data += 0.2
    assert compare(model, changed, [x]).worst_layer == "2"


def test_an_snn_is_no_way_from_its_integer_network(model, x):
    integer_net = freeze(quantize(model, [x], window=31))
    report = compare(integer_net, to_snn(integer_net), [x])
    assert (report.agreement, report.error, report.worst_layer) == (1, 0, None)
    assert list(report.layers) == [node.name for node in integer_net]


def test_a_model_in_training_is_compared_as_in_evaluation_and_left_as_it_was():
    qnn, x = lapis_vit("tiny", image_size=8, channels=1, classes=3), torch.rand(4, 1, 8, 8)
    before = copy.deepcopy(qnn.state_dict())
    report = compare(qnn, freeze(qnn), [x])
    assert report.layers["input"] < 1e-6
    assert "blocks.0.mlp.hidden_codes" in report.layers
    assert qnn.training
    torch.testing.assert_close(qnn.state_dict(), before, rtol=0, atol=0)


def test_a_model_that_cannot_be_traced_is_compared_by_its_results(x):
    report = compare(Apply(lambda x: x.sin()), Apply(lambda x: 1.5 * x.sin()), [x, -x])
    assert (report.agreement, report.error, report.layers) == (1, pytest.approx(0.5), {})


def test_the_table_and_the_plot_show_names_as_text(x, tmp_path):
    model = nn.Sequential()
    model.add_module("$\\bad{$\x1b[2J", nn.ReLU())
    report = compare(model, quantize(model, [x], 31), [x])
    assert "$\\bad{$\\x1b[2J" in str(report)
    assert "<- worst" in str(report)
    report.plot().savefig(tmp_path / "errors.svg")


def test_what_cannot_be_compared_is_refused(model, x):
    for network, batches, reason in [
        ("snn.safetensors", [x], "must be a model"),
        (model, [], "no sample"),
        (model, None, "must be an iterable"),
        (model, [x * torch.nan], "NaN"),
        (nn.Linear(16, 4), [x], "two forms of one network"),
    ]:
        with pytest.raises(ValueError, match=reason):
            compare(model, network, batches)


def test_quantize_warns_of_a_large_loss_with_advice_that_ends_it(model, x):
    with pytest.warns(UserWarning, match=r"Most is lost in input.* Try input_window=255"):
        quantize(model, [x], window=255, input_window=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize(model, [x], window=255, input_window=255)


def test_features_of_unlike_scale_survive_a_short_window():
    features, labels = map(torch.tensor, load_wine(return_X_y=True))
    features, tested = features.float(), torch.arange(len(labels)) % 3 == 0
    model = nn.Sequential(nn.BatchNorm1d(13), nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(features[~tested]), labels[~tested]).backward()
        optimiser.step()
    snn = to_snn(freeze(quantize(model, [features[~tested]], 15, input_window=None)))
    assert (snn(features).argmax(1) == labels).float().mean() >= 0.97
    assert compare(model, snn, [features[tested]]).agreement >= 0.97


def ruined_column(x):
    return torch.stack([1000 * x[:, 0], 20 + x[:, 1] + 0.9 * x[:, 2]], 1)


@pytest.mark.parametrize("pack", [lambda y: y, lambda y: y[:, 1], lambda y: (y[:, :1], y[:, 1:])])
def test_neither_an_offset_nor_a_large_output_hides_an_error(pack, x):
    model = Apply(lambda x: pack(torch.stack([1000 * x[:, 0], 20 + x[:, 1]], 1)))
    batches = [(part, pack(ruined_column(part))[0]) for part in x.split(7)]
    report = compare(model, Apply(lambda x: pack(ruined_column(x))), batches)
    expected = 0.9 * x[:, 2].norm() / (x[:, 1] - x[:, 1].mean()).norm()
    assert report.error == pytest.approx(expected.item(), rel=1e-3)
    assert (report.lost_much, report.agreement) == (True, None)
    assert "class" not in report.summary


def test_classes_are_spoken_of_where_labels_or_names_show_them(model, x):
    labels, one = torch.zeros(300, dtype=torch.int64), nn.Linear(16, 1)
    assert "the largest output is the same for 100.0%" in compare(model, model, [x]).summary
    assert compare(one, one, [x]).agreement is None
    assert "top class" in compare(one, one, [(x, labels)]).summary
    model.class_names = list("abcde")
    assert "top class" in compare(model, model, [x]).summary


def test_one_sample_is_measured_against_its_size(x):
    assert compare(nn.Identity(), Apply(lambda x: 1.5 * x), [x[:1]]).error == pytest.approx(0.5)


def test_a_write_that_the_trace_misses_is_measured_and_refused(x):
    def clipped_through_a_view(x):
        y = 2 * x
        y[:, :8].clamp_(max=0)
        return y

    # The first samples, on which the trace is checked, have nothing to clip.
    x[:3] = -x[:3].abs()
    model = Apply(clipped_through_a_view)
    report = compare(model, Apply(lambda x: 2 * x), [x])
    assert report.error > relative_error(2 * x, model(x)) > 0.4
    with pytest.raises(ValueError, match="in-place writes to a view"):
        quantize(model, [x])


def test_quantize_always_says_how_near_it_came_and_what_would_help(x, caplog):
    model = nn.TransformerEncoderLayer(4, 1, 8, batch_first=True)
    qnn = quantize(model, [x.view(-1, 4, 4)], weight_bits=7)
    assert compare(model, qnn, [x.view(-1, 4, 4)]).summary in caplog.text
    assert "Try attention='dot', window=127, weight_bits=8" in caplog.text
    assert (freeze(qnn).window, freeze(qnn).input_window) == (63, 255)


@pytest.mark.filterwarnings("error:freeze departs")
def test_neurons_that_fire_before_their_pool_are_not_blamed_for_it():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.MaxPool1d(3, 1, 1), nn.Conv1d(2, 2, 1))
    x = torch.randn(32, 2, 9)
    assert max(compare(model, freeze(quantize(model, [x])), [x]).layers.values()) < 0.05
