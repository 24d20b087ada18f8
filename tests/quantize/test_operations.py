import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from lapis_snn import load, save
from lapis_snn import nn as ours
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.models import lapis_vit
from tests.quantize.support import Apply, assert_converts, relative_error
from tests.support import need

SHIFT = torch.tensor([0.5, -0.2, 0.1, 0.0]).view(1, 4, 1, 1)


def changed_in_place(x):
    y = x.clone()
    x.relu_()
    x += y
    x *= 0.5
    return x


def with_shape_logic(x):
    batch, channels, height, width = x.shape
    assert x.dim() == 4
    if width > height:
        x = F.avg_pool2d(x, (x.size(2), 2))
    return x.view(batch, channels, -1).reshape(len(x), -1)


def norm_of_channels(x):
    centred = x - x.mean(1, keepdim=True)
    return centred / torch.sqrt(centred.pow(2).mean(1, keepdim=True) + 0.1)


FUNCTIONS = {
    "layer norm with channels first": norm_of_channels,
    "torch.relu": torch.relu,
    "relu as a method": lambda x: x.relu(),
    "relu6": lambda x: F.relu6(8 * x),
    "clamp": lambda x: x.clamp(min=0) + torch.clamp(x, 0, 0.5),
    "in place": changed_in_place,
    "shapes": with_shape_logic,
    "max pool of a membrane": lambda x: F.max_pool2d(x, 2),
    "dilated max pool": lambda x: F.max_pool2d(x.relu(), 2, 1, 1, 2, ceil_mode=True),
    "two max pools": lambda x: F.max_pool2d(F.max_pool2d(x, 2), 2).relu(),
    "max pool of a mean": lambda x: F.max_pool2d(F.avg_pool2d(x.relu(), 2), 2),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x.relu(), 1).squeeze(),
    "uneven adaptive pool": lambda x: F.adaptive_avg_pool2d(x.relu(), (4, None)),
    "mean over channels": lambda x: torch.mean(x, axis=(1, -1), keepdims=True),
    "one number a sample": lambda x: x.relu().mean((1, 2, 3)),
    "flatten": lambda x: torch.flatten(x, 1).unflatten(1, (8, -1)).unsqueeze(1),
    "permute": lambda x: x.permute(0, 2, 3, 1).contiguous().transpose(-1, 1),
    "cat": lambda x: torch.cat([x.relu(), x, (3 * x).relu()], dim=-2),
    "sums": lambda x: sum([x, x.relu(), torch.add(x, x, alpha=2)]),
    "constants": lambda x: (1 - (x - SHIFT) / (SHIFT + 1)) * 0.1 + (SHIFT - -x) + SHIFT * x,
    "a flat swish": lambda x: (lambda y: y * torch.sigmoid(0.05 * y))(60 * x - 20),
    "down by 0.6": lambda x: F.interpolate(x[..., :3, :], scale_factor=0.6, mode="bilinear"),
    "area": lambda x: F.interpolate(x.relu(), scale_factor=0.6, mode="area"),
    "dropout": lambda x: F.dropout2d(F.dropout(x.float(), 0.2, False), training=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_converts(name):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), Apply(FUNCTIONS[name]))
    assert_converts(model, torch.randn(16, 3, 8, 10), tolerance=0.02)


def test_a_lone_layer_converts():
    assert_converts(nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), torch.randn(16, 4, 20))


def test_a_wrapped_part_is_unwrapped():
    model = nn.Sequential(nn.ReLU(), nn.DataParallel(nn.Linear(4, 2)))
    assert assert_converts(model, torch.randn(16, 4)).names == ("input", "0", "1")


def test_an_input_that_is_changed_in_place_is_not_the_callers():
    batch = torch.randn(16, 4)
    before = batch.clone()
    assert_converts(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 2)), batch)
    assert torch.equal(batch, before)


def test_relu6_still_clips_at_six():
    qnn = quantize(nn.ReLU6(), [torch.full((4, 2), 50.0)], window=15)
    assert qnn(torch.full((1, 2), 50.0)).tolist() == [pytest.approx([6, 6])]


def test_pruned_parametrised_hooked_and_subclassed_layers_convert():
    class Doubled(nn.Linear):
        def forward(self, x):
            return F.linear(x, 2 * self.weight, self.bias)

    pruned, hooked = prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5), nn.Linear(8, 8)
    hooked.register_forward_hook(lambda module, inputs, output: -output)
    normed = parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(pruned, nn.ReLU(), normed, nn.ReLU(), hooked, nn.ReLU(), Doubled(8, 3))
    qnn = assert_converts(model, torch.randn(64, 8))
    assert (freeze(qnn)["0"].weight[pruned.weight_mask == 0] == 0).all()


def test_layers_keep_their_paths_and_a_reused_relu_is_calibrated_for_each_use():
    def forward(model, x):
        return model.relu(model.second(model.relu(model.first(x))))

    block = Apply(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), relu=nn.ReLU())
    block.second.weight.data *= 100
    qnn = assert_converts(nn.Sequential(block), torch.randn(64, 4))
    assert qnn.names == ("input", "0.first", "0.relu", "0.second", "0.relu_2")
    assert qnn["0.relu_2"].step > 10 * qnn["0.relu"].step


def test_our_own_layers_convert_among_float_ones():
    def forward(model, x):
        tokens = model.embed(x)
        tokens = tokens + model.attention(tokens, context=tokens.relu())
        return model.head(tokens.relu().mean(1))

    attention = ours.LapisAttention(32, 1, window=255)
    model = Apply(
        forward, embed=nn.Linear(5, 32), attention=attention, head=ours.LaplexLinear(32, 4)
    )
    assert_converts(model, torch.randn(16, 6, 5))


def test_a_qnn_passes_through_unchanged():
    model = lapis_vit("tiny", image_size=8, channels=1, classes=10).eval()
    batch = torch.rand(4, 1, 8, 8)
    assert torch.equal(freeze(quantize(model, [batch]))(batch), freeze(model)(batch))


def test_a_rule_replaces_every_module_of_its_class():
    class Wide(nn.GELU):
        pass

    shared, first, last = nn.GELU(), nn.Linear(4, 8), nn.Linear(8, 8)
    model = nn.Sequential(first, shared, last, shared, last, Wide())
    batch = torch.randn(64, 4)
    qnn = quantize(model, [batch], 255, rules={nn.GELU: lambda gelu: nn.ReLU()})
    assert relative_error(qnn(batch), last(last(first(batch).relu()).relu()).relu()) < 0.02
    assert model[1] is shared


def test_dead_channels_and_zero_weights_convert():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.ReLU()
    )
    model.extend([nn.Flatten(), nn.Linear(16, 3)])
    batch = torch.randn(16, 2, 4, 4)
    model[0].weight.data[0] = model[1].weight.data[1] = 0
    model[1].bias.data[2] = -100
    assert_converts(model, batch)
    for bias in (1, 1e-30, 0):
        nn.init.zeros_(model[3].weight)
        nn.init.constant_(model[3].bias, bias)
        assert_converts(model, batch)


def test_a_masked_class_leaves_the_other_logits_precise():
    model, batch = nn.Linear(8, 4), torch.randn(32, 8)
    model.bias.data[0] = -1e9
    logits = freeze(quantize(model, [batch], 255))(batch)
    assert relative_error(logits[:, 1:], model(batch)[:, 1:]) < 0.02


def test_a_faint_channel_survives_the_batch_norm_that_amplifies_it():
    def forward(model, x):
        stream = model.first(x)
        return model.norm(stream).relu() + stream

    model = Apply(forward, first=nn.Linear(8, 2), norm=nn.BatchNorm1d(2, 1e-12, momentum=1))
    for parameter in model.first.parameters():
        parameter.data[0] *= 1e-4
    batch = torch.randn(64, 8)
    model(batch)
    assert_converts(model, batch, tolerance=0.02)


def test_a_long_chain_of_meeting_streams_stays_exact():
    def forward(model, x):
        first, second = model.first(x), model.second(x)
        for _ in range(12):
            first, second = 0.7 * first + 0.6 * second, 0.8 * second - 0.5 * first
        return first + second

    assert_converts(
        Apply(forward, first=nn.Linear(8, 4), second=nn.Linear(8, 4)), torch.randn(32, 8)
    )


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_few_bits_are_not_rounded_again_after_a_concatenation(bits):
    def forward(model, x):
        return model.head(torch.cat([model.first(x).relu(), (5 * model.second(x)).relu()], 1))

    model = Apply(forward, first=nn.Linear(6, 8), second=nn.Linear(6, 8), head=nn.Linear(16, 4))
    batch = torch.randn(64, 6)
    qnn = quantize(model, [batch], 63, bits)
    assert relative_error(freeze(qnn)(batch), qnn(batch)) < 0.01


def test_freeze_traces_functions_between_our_layers():
    def forward(model, x):
        return model.head(F.max_pool1d(model.input(x), 2).flatten(1))

    qnn = Apply(forward, input=ours.InputQuantizer((2, 6)), head=ours.QuantizedLinear(6, 3)).eval()
    batch = torch.rand(16, 2, 6)
    assert relative_error(freeze(qnn)(batch), qnn(batch)) < 1e-3


@pytest.mark.parametrize("last", [nn.Softmax(-1), nn.LogSoftmax(1), nn.Softmax2d()])
def test_a_last_softmax_is_applied_to_the_logits(last, tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), last), torch.randn(16, 3, 5, 6)
    save(to_snn(freeze(assert_converts(model, x, tolerance=0.01))), tmp_path / "snn")
    snn = load(tmp_path / "snn")
    assert relative_error(snn(x), model(x)) < 0.01
    host = need("lapis_snn.neurons.spikingjelly").ConvertedNetwork(snn, step_mode="m")
    assert torch.equal(host(x[:1].expand(host.steps, -1, -1, -1, -1)).sum(0), snn(x[:1]))


@pytest.mark.parametrize("target", [None, "loihi"])
def test_freeze_names_a_layer_that_departs_from_the_qnn_and_refuses_a_gross_departure(target):
    model = nn.Sequential(nn.Linear(4, 8), nn.Softplus(), nn.Linear(8, 2))
    qnn = quantize(model, [2 * torch.randn(64, 4)], 255)
    # As a file from before such a softplus was refused may hold it.
    qnn["1"].arguments = (1.0, 1.0)
    with pytest.warns(UserWarning, match=r"departs from the QNN, by \d+% in 1\.codes, "):
        freeze(qnn, target=target)
    qnn["0"].forward = lambda x: x.repeat(1, 2)
    with pytest.raises(ValueError, match=r"depart from the QNN, by \d+% in 1\.codes; "):
        freeze(qnn, target=target)


@pytest.mark.filterwarnings("error:freeze departs")
def test_a_value_that_tips_out_of_a_dead_zone_is_no_departure():
    neurons, layer = ours.Quantizer(15, channels=(4,), spared_tokens=0), ours.QuantizedLinear(4, 4)
    neurons.set_grid(torch.ones(4), torch.zeros(4))
    neurons.dead_zone.fill_(8)
    # The integers' sums lie just inside the dead zone, and the QNN's just outside.
    layer.weight.data.zero_()
    layer.bias.data.fill_(8.4)
    layer.forward = lambda x: torch.full_like(x, 8.6)
    qnn = nn.Sequential(ours.InputQuantizer((4,)), layer, neurons).eval()
    x = torch.rand(2, 4)
    assert (freeze(qnn)(x) - qnn(x)).abs().max().item() == pytest.approx(9)


def test_freeze_holds_a_qnn_to_its_own_forward():
    def forward(model, x):
        y = model.conv(model.input(x)) / x.shape[2]
        if model.clips:
            y[:, :1].clamp_(min=0)
        return y

    qnn = Apply(forward, input=ours.InputQuantizer((2, 6), 255), conv=ours.QuantizedConv1d(2, 2, 1))
    qnn.clips, x = False, torch.rand(4, 2, 9)
    expected = qnn.conv(x) / 9
    assert relative_error(freeze(qnn, input_shape=(2, 9))(x), expected) < 0.01
    qnn.clips, qnn.conv.bias.data[0] = True, -3
    with pytest.raises(ValueError, match=r"its trace does.*in-place writes"):
        freeze(qnn)
