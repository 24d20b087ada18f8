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
        assert report.error == pytest.approx(relative_error(network(x), model(x)), rel=1e-3)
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
    report = compare(Apply(lambda x: x.sin()), Apply(lambda x: 1.5 * x.sin()), [x])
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


def test_features_of_unlike_scale_survive_the_default_window():
    features, labels = map(torch.tensor, load_wine(return_X_y=True))
    features, tested = features.float(), torch.arange(len(labels)) % 3 == 0
    model = nn.Sequential(nn.BatchNorm1d(13), nn.Linear(13, 32), nn.ReLU(), nn.Linear(32, 3))
    optimiser = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(features[~tested]), labels[~tested]).backward()
        optimiser.step()
    snn = to_snn(freeze(quantize(model, [features[~tested]])))
    assert (snn(features).argmax(1) == labels).float().mean() >= 0.97
    assert compare(model, snn, [features[tested]]).agreement >= 0.97
