import re

import pytest
import torch

from benchmarks.studies import ablation
from lapis_snn.datasets import load_split


def build(variant):
    return ablation.build(ablation.VARIANTS[variant], load_split("digits", train=False), seed=0)


def attention_of(variant):
    return build(variant).blocks[0].attention


def mixed_by(scores, layer, v):
    return (scores / layer.tau[:, None, None]).softmax(3) @ v


@pytest.fixture
def qkv():
    return torch.randint(5, 10, (3, 1, 2, 6, 32)).float()


def test_the_dot_product_starts_as_torchs(qkv):
    layer, (q, k, v) = attention_of("dot"), qkv
    values = [(x - 7) * layer.timing_codes.step for x in (q, k)]
    expected = torch.nn.functional.scaled_dot_product_attention(*values, v)
    torch.testing.assert_close(layer._attend(q, k, v, None), expected)


@pytest.mark.parametrize(
    ("variant", "power", "spread"),
    [("gaussian", 2, ablation.SQUARED_SPREAD), ("hamming", 0, ablation.HAMMING_SPREAD)],
)
def test_the_other_distances_are_cdists(qkv, variant, power, spread):
    layer, (q, k, v) = attention_of(variant), qkv
    distances = torch.cdist(q, k, p=power) ** max(power, 1)
    expected = mixed_by(-distances / spread, layer, v)
    torch.testing.assert_close(layer._attend(q, k, v, None), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("variant", ablation.VARIANTS)
def test_every_variant_starts_from_the_same_weights(variant):
    expected = build("lapis").state_dict()
    if variant == "none":
        expected = {name: x for name, x in expected.items() if ".attention." not in name}
    torch.testing.assert_close(build(variant).state_dict(), expected, rtol=0, atol=0)


def test_without_attention_no_token_hears_of_another():
    tokens = torch.randn(1, 16, 64)
    changed = torch.cat([tokens[:, :1], -tokens[:, 1:]], 1)
    for variant, alone in (("none", True), ("lapis", False)):
        blocks = build(variant).blocks.eval()
        assert torch.equal(blocks(tokens)[:, 0], blocks(changed)[:, 0]) == alone


@pytest.mark.slow
def test_the_study_trains_and_scores_as_an_snn_what_converts(tmp_path, monkeypatch, capsys):
    arguments = ["4-bit", "hamming", "--data", "digits", "--seeds", "0", "--folder", str(tmp_path)]
    monkeypatch.setattr("sys.argv", ["ablation", *arguments])
    ablation.main()
    lapis, hamming = capsys.readouterr().out.splitlines()
    assert "SNN" in lapis and "SNN" not in hamming
    # Chance is 10%.
    assert all(float(score) > 30 for score in re.findall(r"([\d.]+)%", lapis + hamming))
