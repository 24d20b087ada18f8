"""Token ids, and attention with masks, biases and windows, against torch and Hugging Face."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lapis_snn import load, save
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.nn.signature import tensors_in
from tests.quantize.support import Apply, assert_converts, relative_error
from tests.support import need

LENGTH = 8
BIAS = torch.randn(2, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(0)) * 2


def sentences(count=48, padding=0):
    real = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (count, 1))
    ids = torch.randint(3, 30, (count, LENGTH)).where(real, padding)
    return {"input_ids": ids, "attention_mask": real.long()}


class Attention(nn.Module):
    """``mix(q, k, v, ids)`` on two heads. It gives the result at the first two tokens."""

    def __init__(self, mix):
        super().__init__()
        self.embed, self.qkv, self.mix = nn.Embedding(30, 8), nn.Linear(8, 24), mix

    def forward(self, ids):
        q, k, v = self.qkv(self.embed(ids)).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return self.mix(q, k, v, ids)[:, :, :2]


def filled(q, k, v, ids):
    return (q @ k.mT / 2).masked_fill(ids[:, None, None] == 0, -1e9).softmax(-1) @ v


def added(q, k, v, ids):
    mask = (1.0 - (ids > 0).float())[:, None, None] * -10000
    return (mask + q @ k.mT * 0.5 + BIAS[:, 0]).softmax(-1) @ v


def in_windows(q, k, v, ids):
    q, k, v = (x.unflatten(2, (2, 4)).transpose(1, 2) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, BIAS[:, :, :4, :4])
    return mixed.transpose(1, 2).flatten(2, 3)


def causal(q, k, v, ids):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    ("mix", "attention"),
    [(filled, "dot"), (added, "dot"), (in_windows, "dot"), (causal, "dot"), (in_windows, "lapis")],
)
def test_attention_keeps_its_mask_and_its_bias(mix, attention):
    tolerance = 0.03 if attention == "dot" else 0.08
    assert_converts(Attention(mix), sentences()["input_ids"], tolerance, attention=attention)


def test_torchs_encoder_keeps_its_padding_mask():
    def forward(model, ids):
        return model.layer(model.embed(ids), src_key_padding_mask=ids == 2)[:, 0]

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Apply(forward, embed=nn.Embedding(30, 8), layer=layer)
    assert_converts(model, sentences(padding=2)["input_ids"], attention="dot")


def hugging_face(kind, **settings):
    transformers = need("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **settings)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {"attn_implementation": "eager", "hidden_act": "gelu_new"}),
        ("roberta", {}),
    ],
)
@torch.no_grad()
def test_an_encoder_of_hugging_face_converts(kind, settings):
    model = hugging_face(kind, intermediate_size=32, **settings)
    batch = sentences(padding=model.config.pad_token_id)
    integer_net = freeze(quantize(model, [batch], 255, attention="dot"))
    assert relative_error(integer_net(batch)["logits"], model(**batch).logits) < 0.05


@torch.no_grad()
def test_a_sentence_depends_neither_on_its_padding_nor_on_its_batch(tmp_path):
    model, batch = hugging_face("distilbert", hidden_dim=32), sentences()
    short = {key: x[:, :5] for key, x in sentences(8).items()}
    save(quantize(model, [short, batch], 63), tmp_path / "qnn")
    integer_net = freeze(load(tmp_path / "qnn"))
    save(to_snn(integer_net), tmp_path / "snn")
    snn = load(tmp_path / "snn")
    assert verify(integer_net, snn, [batch, short])
    logits = snn(**batch)["logits"]
    assert relative_error(logits, model(**batch).logits) < 0.25

    other_padding = batch["input_ids"].where(batch["attention_mask"] == 1, 17)
    assert torch.equal(snn(other_padding, batch["attention_mask"])["logits"], logits)
    for at, length in enumerate(batch["attention_mask"].sum(1)[:6]):
        alone = {key: x[at : at + 1, :length] for key, x in batch.items()}
        assert torch.equal(snn(alone)["logits"][0], logits[at])

    host = need("lapis_snn.neurons.snntorch").ConvertedNetwork(snn)
    two = {key: x[:2] for key, x in batch.items()}
    assert torch.equal([host(two) for _ in range(host.steps)][-1]["logits"], logits[:2])

    with pytest.raises(ValueError, match=r"must lie in 0\.\.29, got 30"):
        snn(torch.full((1, 3), 30), torch.ones(1, 3).long())
    with pytest.raises(ValueError, match="calibrate on sentences padded to this length"):
        snn(torch.ones(1, 9).long(), torch.ones(1, 9).long())


@pytest.mark.parametrize(
    ("mix", "reason"),
    [
        (lambda q, k, v, ids: filled(q, k, v, ids.flip(1)), "its mask must be fixed"),
        (lambda q, k, v, ids: (q @ k.mT * BIAS[:, 0]).softmax(-1) @ v, "more than one number"),
        (lambda q, k, v, ids: (q @ k.mT).tanh().softmax(-1) @ v, "not a product of q and k"),
        (lambda q, k, v, ids: v * ids[:, None, :, None], "can read whole numbers"),
    ],
)
def test_attention_that_cannot_be_kept_is_refused(mix, reason):
    with pytest.raises(ValueError, match=reason):
        quantize(Attention(mix), [sentences()["input_ids"]])


class Encoder(nn.Module):
    """``pool(tokens, mask)`` of one block's tokens."""

    def __init__(self, pool):
        super().__init__()
        self.embed, self.pool = nn.Embedding(30, 8), pool
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, input_ids, attention_mask):
        tokens = self.layer(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)
        return self.pool(tokens, attention_mask)


def as_sentence_transformers(x, mask):
    mask = mask.unsqueeze(-1).expand(x.size()).float()
    return torch.sum(x * mask, 1) / torch.clamp(mask.sum(1), min=1e-9)


def cut(batch, length):
    return {key: x[:, :length] for key, x in batch.items()}


@pytest.mark.parametrize(
    "pool",
    [
        as_sentence_transformers,
        lambda x, mask: x.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True),
        lambda x, mask: (x * (mask / mask.sum(1, True))[..., None]).sum(1, keepdim=True),
        lambda x, mask: (x[:, 0], x[:, 1:].mT, x.softmax(-1)),
    ],
)
@torch.no_grad()
def test_a_shorter_sentence_gets_the_models_own_result(pool, tmp_path):
    model, short = Encoder(pool).eval(), cut(sentences(16), 5)
    short["attention_mask"][:] = 1 if isinstance(model(**short), tuple) else short["attention_mask"]
    save(quantize(model, [sentences()], 127, attention="dot"), tmp_path / "qnn")
    qnn = load(tmp_path / "qnn")
    save(to_snn(freeze(qnn)), tmp_path / "snn")
    snn = load(tmp_path / "snn")
    assert verify(freeze(qnn), snn, [short])
    for network in (qnn, snn):
        pairs = zip(tensors_in(network(short)), tensors_in(model(**short)), strict=True)
        assert all(relative_error(*pair) < 0.05 for pair in pairs)
    with pytest.raises(ValueError, match="as many tokens"):
        snn(short["input_ids"], sentences(16)["attention_mask"])


@pytest.mark.parametrize(
    "pool", [lambda x, _: x.mean(1), lambda x, _: x[:, -1], lambda x, _: x.flip(1)]
)
def test_a_shorter_sentence_is_refused_where_padding_would_change_its_result(pool):
    qnn = quantize(Encoder(pool), [sentences(8)], attention="dot")
    for network in (qnn, freeze(qnn)):
        with pytest.raises(ValueError, match="takes 8 tokens, got 5; padding would change"):
            network(cut(sentences(2), 5))


@torch.no_grad()
def test_gpt2_gives_the_logits_of_the_last_real_token():
    transformers = need("transformers")
    sizes = {"vocab_size": 30, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, initializer_range=0.2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(30, (48, LENGTH))
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    snn, short = to_snn(freeze(quantize(model, [batch], 127, attention="dot"))), cut(batch, 5)
    assert relative_error(snn(short)["logits"][:, -1], model(**short).logits[:, -1]) < 0.08
    assert compare(model, snn, [short, batch]).error < 0.12
