"""Norms, smooth activations and softmax attention, as people write them."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lapis_snn import energy, graph, load, save
from lapis_snn.converters import freeze, quantize, to_snn, verify
from lapis_snn.nn.pointwise import FUNCTIONS
from tests.quantize.support import Apply, assert_converts, relative_error

ACTIVATIONS = {name: getattr(F, name, None) for name in FUNCTIONS} | {
    "abs": torch.abs,
    "square": torch.square,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "swish": lambda x: x * torch.sigmoid(1.702 * x),
    "falling leaky_relu": lambda x: F.leaky_relu(x, -0.3),
    "one-sided clamp": lambda x: x.clamp(min=-1),
}


@pytest.mark.parametrize(("signed", "top"), [(False, 31), (True, 2 * 31)])
@pytest.mark.parametrize("name", ACTIVATIONS)
@torch.no_grad()
def test_a_ladder_gives_the_code_that_rounding_the_function_gives(name, signed, top):
    x = torch.linspace(-6, 6, 600).view(-1, 2) * torch.tensor([1, 0.5])
    qnn = quantize(Apply(ACTIVATIONS[name]), [x], 31, input_window=255, signed=signed)
    integer_net, (scale, zero_point) = freeze(qnn), qnn.steps[-1].grid
    [found] = [z for node, z in integer_net.trace(x) if isinstance(node, graph.Ladder)]
    levels = (ACTIVATIONS[name](qnn["input"](x)) / scale + zero_point).clamp(0, top)
    assert (found - levels).abs().max() < 0.51
    assert len(found.unique()) > 16
    assert verify(integer_net, to_snn(integer_net), [x])


class RootMeanSquare(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(12))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6))


class WrittenOutLayerNorm(nn.LayerNorm):
    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean).pow(2).mean(-1, keepdim=True)
        return self.weight * ((x - mean) / torch.sqrt(variance + self.eps)) + self.bias


NORMS = {
    "layer norm": lambda: nn.LayerNorm(12),
    "over two axes": lambda: nn.LayerNorm((5, 12)),
    "a large epsilon": lambda: nn.LayerNorm(12, eps=0.5),
    "rms norm": lambda: nn.RMSNorm(12),
    "rms norm written out": RootMeanSquare,
    "layer norm written out": lambda: WrittenOutLayerNorm(12),
}


@pytest.mark.parametrize("name", NORMS)
@torch.no_grad()
def test_a_norm_is_one_layer_of_neurons_that_follows_the_float_one(name):
    norm, x = NORMS[name](), torch.randn(64, 5, 6)
    for parameter in norm.parameters():
        parameter.normal_()[..., 0] = 0
    qnn = assert_converts(nn.Sequential(nn.Linear(6, 12), norm), x, tolerance=0.02)
    assert [type(x) for x in freeze(qnn) if x.fires] == [graph.Encode, graph.Norm]


@torch.no_grad()
def test_a_norm_stays_precise_for_small_tokens_beside_huge_ones():
    def forward(model, x):
        return model.norm(model.embed(x) + sizes * outlier)

    sizes, outlier = torch.tensor([[0.0], [2000], [0]]), torch.eye(16)[3]
    model = Apply(forward, embed=nn.Linear(4, 16), norm=nn.LayerNorm(16))
    assert_converts(model, torch.randn(64, 3, 4), tolerance=0.02)


def test_class_and_register_tokens_are_placed_and_taken():
    first, registers, places = torch.randn(1, 1, 8), torch.randn(1, 2, 8), torch.randn(6, 8)

    def forward(model, x):
        x = torch.cat([first.expand(len(x), -1, -1), model.embed(x)], 1) + places
        x = torch.cat([x[:, :1], registers.expand(len(x), -1, -1), x[:, 1:]], 1)
        return torch.cat([x[:, 0], x[:, 2], x[:, -1], x[:, 3:].mean(1)], -1)

    assert_converts(Apply(forward, embed=nn.Linear(4, 8)), torch.randn(64, 5, 4), tolerance=0.01)


def heads(x):
    return x.unflatten(2, (2, -1)).transpose(1, 2)


def separate(mix):
    def forward(model, x):
        return model.out(mix(*map(heads, model.qkv(x).chunk(3, -1))).transpose(1, 2).flatten(2))

    return forward


def fused(model, x):
    q, k, v = model.qkv(x).reshape(len(x), 6, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
    weights = F.dropout(((q * 8**-0.5) @ k.transpose(-2, -1)).softmax(dim=-1), 0.1, False)
    return model.out((weights @ v).transpose(1, 2).reshape(len(x), 6, 16))


def folded_into_the_batch(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(F.softmax(torch.bmm(q, k.mT) / math.sqrt(8), -1), v).unflatten(0, (-1, 2))


def by_einsum(q, k, v):
    scores = torch.einsum("b h i d, b h j d -> b h i j", q, k) * 0.3
    weights = (scores - scores.amax(-1, keepdim=True)).softmax(-1)
    return torch.einsum("bhij,bhjd->bhid", weights, v)


def one_head(model, x):
    q, k, v = model.qkv(x).split(16, 2)
    return torch.softmax(q @ k.transpose(1, 2) / 4, 2) @ v


def sequence_first(model, x):
    x = x.transpose(0, 1)
    return model.module(x[:2], x, x)[0].transpose(0, 1)


FORMS = {
    "fused call": separate(F.scaled_dot_product_attention),
    "own scale": separate(lambda *x: F.scaled_dot_product_attention(*x, scale=0.1)),
    "normed q and k": separate(
        lambda q, k, v: F.scaled_dot_product_attention(F.layer_norm(q, [8]), k.tanh(), v)
    ),
    "fused projection": fused,
    "heads in the batch": separate(folded_into_the_batch),
    "einsum": separate(by_einsum),
    "one head": one_head,
    "torch's module": sequence_first,
}


def attending(forward):
    layers = {"qkv": nn.Linear(16, 48), "out": nn.Linear(16, 16, bias=False)}
    model = Apply(forward, module=nn.MultiheadAttention(16, 2), **layers)
    # Sharp enough that attention differs much from a mean.
    model.qkv.weight.data *= 2
    return model


@pytest.mark.parametrize("name", FORMS)
def test_attention_is_found_however_it_is_written(name):
    x = torch.randn(64, 6, 16)
    qnn = assert_converts(attending(FORMS[name]), x, tolerance=0.04, attention="dot")
    assert sum(isinstance(node, graph.DotAffinity) for node in freeze(qnn)) == 1


@pytest.mark.parametrize("attention", ["lapis", "dot"])
@pytest.mark.parametrize("normalize", ["exact", "pow2"])
@torch.no_grad()
def test_converted_attention_is_far_nearer_to_softmax_than_a_mean_is(attention, normalize):
    model, x, unseen = attending(fused), torch.randn(256, 6, 16), torch.randn(64, 6, 16)
    qnn = quantize(model, [x], 63, attention=attention, normalize=normalize)
    integer_net, expected = freeze(qnn), model(unseen)
    mean = model.out(model.qkv(unseen)[..., 32:].mean(1, keepdim=True)).expand_as(expected)
    assert relative_error(integer_net(unseen), expected) < 0.6 * relative_error(mean, expected)
    # One code that freezing tips can halve or double a row under pow2.
    assert relative_error(integer_net(unseen), qnn(unseen)) < (0.1 if normalize == "pow2" else 0.05)
    snn = to_snn(integer_net)
    for snn.event_driven in (True, False):
        assert verify(integer_net, snn, [unseen[:4], 100 * unseen[:2]])


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_transformer_encoder_converts_trains_and_is_saved(norm_first, tmp_path):
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, 0.1, "gelu", batch_first=True, norm_first=norm_first
    )
    model, x = (
        nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first),
        torch.randn(64, 5, 16),
    )
    qnn = assert_converts(model, x, tolerance=0.1)
    integer_net = freeze(qnn)
    assert not any(x.is_floating_point() for x in integer_net.state_dict().values())
    for network in (qnn, integer_net):
        save(network, tmp_path / "network")
        assert torch.equal(load(tmp_path / "network")(x), network(x))

    # A dense block: four projections, the product of q and k, and mixing. Copies add nothing.
    attention = energy.estimate(integer_net, [x[:2]]).attention
    assert attention.dense_macs == 2 * (4 * 5 * 16 * 16 + 5 * 5 * (16 + 16))
    (qnn.train()(x) * x).sum().backward()
    assert all(parameter.grad.any() for parameter in qnn.parameters())


@pytest.mark.parametrize(
    ("mix", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(2) @ v, "not over the keys"),
        (lambda q, k, v: (q @ k.mT).tanh().softmax(3) @ v, "not a product of q and k"),
    ],
)
def test_attention_that_cannot_be_matched_is_listed_with_the_other_faults(mix, reason):
    model = nn.Sequential(attending(separate(mix)), nn.Hardshrink())
    with pytest.raises(
        ValueError, match=rf"(?s)\n  0 \(Apply\): [^\n]*{reason}.*\n  1 \(Hardshrink"
    ):
        quantize(model, [torch.randn(4, 6, 16)])
