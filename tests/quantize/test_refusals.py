import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lapis_snn.converters import freeze, quantize
from tests.quantize.support import Apply


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def refusal(model, shape=(4,), **options):
    with pytest.raises(ValueError, match="cannot convert") as caught:
        quantize(model, [torch.randn(5, *shape)], **options)
    return str(caught.value)


def test_one_error_lists_every_fault_by_path_before_calibration():
    def branching(model, x):
        return model.taken(x) if x.abs().sum() > 0 else model.untaken(model.fine(x))

    def batches():
        yield torch.randn(5, 4)
        pytest.fail("calibration began")

    gate = Apply(branching, taken=nn.Softshrink(), untaken=nn.LogSigmoid(), fine=nn.Linear(4, 4))
    inner = nn.Sequential(nn.Linear(4, 4), nn.Hardshrink(), nn.GELU(), nn.Softmin(1))
    model = nn.Sequential(inner, gate, nn.ReLU(), Apply(lambda x: x.sin() / x))
    with pytest.raises(ValueError, match="cannot convert Sequential") as caught:
        quantize(model, batches())
    assert re.findall(r"^  (\S+) \((\w+)\)", str(caught.value), re.MULTILINE) == [
        ("0.1", "Hardshrink"),
        ("0.3", "Softmin"),
        ("1", "Apply"),
        ("1.taken", "Softshrink"),
        ("1.untaken", "LogSigmoid"),
        ("3", "Apply"),
        ("3", "Apply"),
    ]
    assert "1 (Apply): its control flow" in str(caught.value)


def test_a_softplus_that_jumps_is_refused():
    assert "jumps down at its threshold of 1" in refusal(nn.Softplus(threshold=1))


def overwritten(x):
    x[:, 0] = 0
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x / x.max().item(), "depends on the data"),
        (lambda x: x * float(x.sum()), "depends on the data"),
        (lambda x: torch.from_numpy(x.numpy()) + x, "depends on the data"),
        (lambda x: x - x.mean(0), "mixes the samples"),
        (lambda x: torch.cat([x, x]), "mixes the samples"),
        (lambda x: x.view(-1, 2), "batch must stay"),
        (lambda x: F.pad(x, [0, 0, 3, 3]), "mixes the samples"),
        (lambda x: F.pad(x, [1, 1], value=-torch.inf), "pads with -inf"),
        (lambda x: x.pow(3), "pow has no spiking form"),
        (lambda x: x + torch.arange(len(x))[:, None], "samples of a batch differently"),
        (lambda x: x.gather(1, x.argsort(1)), "gather has no spiking form"),
        (overwritten, "indexing"),
        (lambda x: x.flip(0), "mixes the samples"),
        (lambda x: x.half().float(), "half"),
        (lambda x: x.clamp(x, 2 * x), "two numbers"),
        (lambda x: F.dropout(x), "drops in evaluation"),
        (lambda x: 2 * F.log_softmax(x, 1), "as a model's last step"),
        (lambda x: F.linear(x, x), "weights depend on the data"),
        (lambda x: (x, torch.ones(3)), "computed from its input"),
    ],
)
def test_an_operation_without_a_spiking_form_is_named(function, reason):
    assert reason in refusal(nn.Sequential(nn.Linear(4, 4), Apply(function)))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4, track_running_stats=False),
        nn.Softmax(0),
        nn.TransformerEncoderLayer(4, 1, 8),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_a_layer_without_a_spiking_form_is_named(layer):
    assert "\n  1" in refusal(nn.Sequential(nn.ReLU(), layer), (4, 4))


def test_a_layer_that_fx_cannot_trace_is_named_with_those_after_it():
    model = Apply(lambda m, x: m.last(m.lstm(x)[0]), lstm=nn.LSTM(4, 4), last=nn.Hardshrink())
    message = refusal(model, (3, 4))
    assert "lstm (LSTM)" in message
    assert "last (Hardshrink)" in message


def written_through_a_view(x):
    x.view(len(x), 2, 2).relu_()
    return x


@pytest.mark.parametrize(
    "function", [written_through_a_view, lambda x: x / len(x), lambda x: x + torch.randn(4)]
)
def test_a_model_that_differs_from_its_trace_is_refused(function):
    with pytest.raises(ValueError, match="does not compute what its trace does"):
        quantize(Apply(function), [torch.randn(5, 4)])


@pytest.mark.parametrize(
    ("batches", "reason"),
    [
        ([], "no sample"),
        ([torch.empty(0, 4)], "no sample"),
        ([torch.rand(2, 4), torch.full((2, 4), torch.nan)], "batch 1 holds NaN"),
        ([torch.full((2, 4), torch.inf)], "NaN or infinity"),
        ([torch.rand(2, 4), torch.rand(2, 5)], "batch 1 has samples shaped"),
        ([torch.ones(2, 4, dtype=torch.uint8)], "must hold floats"),
        ([torch.rand(4)], "not single samples"),
        ([torch.rand(2, 5)], "Sequential fails on"),
        ([{"x": torch.rand(2, 4)}], "unexpected keyword argument 'x'"),
        (["text"], "each batch must be a tensor"),
        (None, "must be an iterable"),
        (5, "must be an iterable"),
        ([torch.quantize_per_tensor(torch.rand(2, 4), 0.1, 0, torch.qint8)], "must hold floats"),
    ],
)
def test_bad_calibration_data_is_refused(batches, reason):
    with pytest.raises(ValueError, match=reason):
        quantize(mlp(), batches)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"window": 256}, "window"),
        ({"input_window": 0}, "window"),
        ({"attention": "softmax"}, "attention must be"),
        ({"normalize": "none"}, "normalize must be"),
        ({"weight_bits": 1}, "weight_bits"),
        ({"rules": {"GELU": nn.ReLU}}, "rules must map"),
        ({"rules": {nn.ReLU: nn.ReLU6()}}, "rules must map"),
        ({"rules": {nn.ReLU: lambda relu: None}}, "must return a module"),
    ],
)
def test_a_bad_option_is_refused(options, reason):
    with pytest.raises(ValueError, match=reason):
        quantize(mlp(), [torch.rand(2, 4)], **options)


@pytest.mark.filterwarnings("ignore:.*jit")
def test_torchscript_is_refused():
    with pytest.raises(ValueError, match="TorchScript"):
        quantize(torch.jit.script(mlp()), [torch.rand(2, 4)])


def test_a_weight_that_is_nan_is_found_by_its_layer():
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"^2 gives NaN"):
        quantize(model, [torch.rand(2, 4)])


def test_sums_too_large_to_be_exact_are_refused():
    model = mlp()
    model[0].bias.data[0] = -1e20
    with pytest.raises(ValueError, match=r"cannot freeze 1: .* exact only below 2\^53"):
        freeze(quantize(model, [torch.rand(8, 4)]))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_model_is_refused():
    exported = torch.export.export(mlp(), (torch.rand(2, 4),))
    for model in (exported, exported.module()):
        with pytest.raises(ValueError, match=r"from before torch\.export"):
            quantize(model, [torch.rand(2, 4)])


def test_weights_that_another_tool_has_quantised_are_refused():
    class Packed(torch.Tensor):
        pass

    model = mlp()
    model[2].weight = nn.Parameter(model[2].weight.data.as_subclass(Packed))
    with pytest.raises(ValueError, match=r"2\.weight is a Packed"):
        quantize(model, [torch.rand(2, 4)])


@pytest.mark.filterwarnings("ignore")
def test_a_model_that_torch_has_quantised_is_refused():
    model = torch.ao.quantization.quantize_dynamic(mlp())
    with pytest.raises(ValueError, match="another tool has quantised"):
        quantize(model, [torch.rand(2, 4)])


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, x: nn.MultiheadAttention(4, 2, batch_first=True).eval()(q, x, x)[0],
        lambda q, x: F.scaled_dot_product_attention(q, x, x),
        lambda q, x: F.scaled_dot_product_attention(x, q, q),
        lambda q, x: (q @ x.mT / 2).softmax(-1) @ x,
    ],
)
def test_learned_queries_are_named(attend):
    queries = torch.randn(1, 3, 4)

    def forward(x):
        with torch.random.fork_rng():
            return attend(queries.expand(len(x), -1, -1), x)

    assert "learned or constant, as DETR's queries" in refusal(Apply(forward), (5, 4))
