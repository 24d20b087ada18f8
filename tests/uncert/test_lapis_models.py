import copy

import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert, energy, load, save
from lapis_snn.converters import freeze, to_snn, verify
from lapis_snn.graph import IntegerNetwork, Sum
from lapis_snn.nn import Quantizer
from lapis_snn.uncert import find_handle, fit_heads
from tests.support import need
from tests.uncert import formula
from tests.uncert.formula import small_qnn

FORMS = {"QNN": lambda qnn: qnn, "integer": freeze, "SNN": lambda qnn: to_snn(freeze(qnn))}
every_form = pytest.mark.parametrize("form", FORMS)


def values(network, x):
    return {node.name: value for node, value in network.trace(x)}


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({}, torch.float64),
        ({"head": "laplex", "window": 4, "classes": 40}, torch.float32),
    ],
)
def test_a_qnn_is_scored_by_the_part_of_each_code_that_has_arrived(options, dtype):
    qnn, x = (part.to(dtype) for part in small_qnn(**options))
    stream = qnn.tokens(qnn.stem(qnn.input(x)))
    for block in qnn.blocks:
        arrived = formula.views(qnn.output_codes.codes(stream), qnn.output_codes.window)
        chosen = formula.highest(formula.scores(qnn.head(arrived * qnn.output_codes.step)), 6)
        stream = formula.through_block(lambda x, b=block: b(x[0])[None], stream[None], chosen)[0]
    handle = apply_uncert(qnn, 0.5, blocks="all")
    torch.testing.assert_close(qnn(x), qnn.head(qnn.output_codes(stream).mean(1)))
    mask = handle.kept(x)["blocks.1"]
    assert mask.shape == (6, 4, 3) and formula.places(mask) == chosen


def test_a_users_own_qnn_is_scored_through_its_quantizer():
    net = nn.Sequential(nn.Linear(8, 8), Quantizer(7, zero_point=3), nn.Linear(8, 4))
    x = torch.randn(3, 10, 8)
    logits = net[2]((formula.views(net[1].codes(x), 7) - 3) * net[1].step)
    handle = apply_uncert(net, 0.5, blocks=["0"], head=net[1:], layout="BNC")
    assert formula.places(handle.kept(x)["0"]) == formula.highest(formula.scores(logits), 5)


def test_a_replaced_head_is_the_one_that_scores():
    qnn, x = small_qnn()
    handle = apply_uncert(qnn, score=lambda tokens, logits: logits[0, :, :, 29])
    qnn.replace_head(30)
    assert qnn(x).shape == (6, 30) and handle.blocks == ("blocks.1",)


@pytest.mark.parametrize("weight_bits", [3, 8])
def test_a_frozen_network_scores_and_prunes_as_its_qnn_does(weight_bits):
    qnn, x = small_qnn(weight_bits=weight_bits, window=255)
    qnn.output_codes.log_step += 1
    network = freeze(qnn)
    assert any((node.gains[0] > 1).any() for node in network if isinstance(node, Sum))
    whole, seen = qnn(x), []

    def first_tokens(tokens, logits):
        seen.append(logits)
        return torch.zeros(logits.shape[1:3])

    for model in (qnn, network):
        apply_uncert(model, 0.5, blocks="all", score=first_tokens)
    expected, found = qnn(x), network(x)
    assert (found - expected).norm() < 0.15 * (whole - expected).norm()
    assert (seen[2] - seen[0]).norm() < 0.03 * seen[0].norm()

    find_handle(network).remove()
    apply_uncert(network, 0.5, blocks=0)
    scores = values(network, x)["blocks.0.uncert.score"]
    assert scores.dtype == torch.int64
    torch.testing.assert_close(
        scores.double() / (255 << 30), formula.scores(seen[2]), rtol=0, atol=2e-4
    )


@pytest.mark.parametrize(
    "score",
    [
        "uncert",
        "std",
        "attention",
        "difference",
        "firing_rate",
        "random",
        lambda x, logits: (x.sum(3) * logits[..., 0]).sum(0),
    ],
)
@pytest.mark.parametrize("options", [{}, {"window": 255, "weight_bits": 4, "classes": 37}])
def test_the_pruned_snn_equals_the_pruned_integer_network(score, options):
    qnn, x = small_qnn(**options)
    integer_net = freeze(qnn)
    snn = to_snn(integer_net)
    for network in (integer_net, snn):
        apply_uncert(network, 0.4, score=score, blocks="all")
    assert snn.record(x)["blocks.0.mlp.hidden_codes"].shape[1:] == (6, 5, 128)
    assert verify(integer_net, snn, [x]).mismatches == 0
    snn.event_driven = False
    assert verify(integer_net, snn, [x[:2]]).mismatches == 0


def test_verify_notices_when_only_one_network_is_pruned_or_scores_otherwise():
    qnn, x = small_qnn()
    integer_net = freeze(qnn)
    snn = to_snn(integer_net)
    apply_uncert(snn, 0.5)
    with pytest.raises(ValueError, match="different layers"):
        verify(integer_net, snn, [x])
    apply_uncert(integer_net, 0.5, lam=0)
    assert verify(integer_net, snn, [x]).first_layer == "blocks.1.uncert.score"


@every_form
def test_keeping_every_token_and_removing_the_handle_change_nothing(form):
    qnn, x = small_qnn()
    model = FORMS[form](qnn)
    whole, before, attributes = model(x), copy.deepcopy(model.state_dict()), set(vars(model))
    handle = apply_uncert(model, 1)
    assert torch.equal(model(x), whole) and handle.kept(x)["blocks.1"].all()
    handle.keep = 0.25
    assert not torch.equal(model(x), whole)
    assert handle.kept(x)["blocks.1"].sum((1, 2)).tolist() == [3] * 6
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    handle.remove()
    assert torch.equal(model(x), whole) and set(vars(model)) == attributes


@every_form
@pytest.mark.parametrize("score", ["uncert", "random"])
def test_a_sample_does_not_depend_on_its_batch_even_beside_a_nan(form, score):
    qnn, x = small_qnn()
    model = FORMS[form](qnn)
    apply_uncert(model, 0.5, score=score)
    x[0, 0, 0, 0] = torch.nan
    alone = torch.cat([model(image[None]) for image in x])
    torch.testing.assert_close(alone, model(x), equal_nan=True)
    assert alone.isnan().any(1).tolist() == [True] + [False] * 5
    assert model(x[:0]).shape == (0, 10)


@every_form
def test_one_token_and_a_window_of_one_step_work(form):
    for options, kept in (({"image_size": (2, 2)}, 1), ({"window": 1}, 6)):
        qnn, x = small_qnn(**options)
        model = FORMS[form](qnn)
        assert apply_uncert(model, 0.5).kept(x[:1])["blocks.1"].sum() == kept
        assert model(x[:1]).isfinite().all()


def test_pruning_follows_a_model_through_freeze_and_to_snn():
    qnn, x = small_qnn()
    expected = to_snn(freeze(qnn))
    whole = expected(x)
    options = {"keep": 0.5, "blocks": [0], "score": "random", "seed": 3}
    apply_uncert(expected, **options)
    handle = apply_uncert(qnn, **options)
    snn = to_snn(freeze(qnn))
    assert torch.equal(snn(x), expected(x)) and find_handle(qnn) is handle
    find_handle(snn).remove()
    assert torch.equal(snn(x), whole)


@pytest.mark.parametrize("score", ["attention", "difference", "uncert"])
@pytest.mark.parametrize(("mode", "restore"), [("prune", False), ("merge", True), ("merge", False)])
def test_dropping_and_merging_are_alike_in_all_three_forms(mode, restore, score):
    qnn, x = small_qnn(window=255)
    whole = qnn(x)
    handle = apply_uncert(qnn, [0.6, 0.5], blocks="all", mode=mode, restore=restore, score=score)
    network = freeze(qnn)
    assert verify(network, to_snn(network), [x]).mismatches == 0
    masks = [each.kept(x) for each in (handle, find_handle(network))]
    same = torch.stack([(masks[0][name] == masks[1][name]).all(2).all(1) for name in masks[0]]).all(
        0
    )
    assert same.sum() >= 3
    assert (network(x) - qnn(x))[same].norm() < 0.25 * (whole - qnn(x))[same].norm()


@every_form
def test_a_token_joins_the_kept_one_whose_spike_times_are_nearest(form):
    qnn, x = small_qnn(window=255, normalize="exact")
    stream = qnn.tokens(qnn.stem(qnn.input(x)))
    codes = qnn.blocks[0].attention.input_codes.codes(stream)
    groups = torch.cdist(codes, codes[:, :3], p=1).argmin(2)
    members = (groups[:, :, None] == groups[:, None]).float()
    # A token that is there as often as it has members counts for all of them.
    repeated = members @ stream / members.sum(2, keepdim=True)
    expected, whole = qnn.head(qnn.output_codes(qnn.blocks(repeated)).mean(1)), qnn(x)
    model = FORMS[form](qnn)
    first_three = lambda tokens: torch.zeros(tokens.shape[1:3])  # noqa: E731
    apply_uncert(model, 0.25, mode="merge", restore=False, blocks=0, score=first_three)
    assert (model(x) - expected).norm() < 0.15 * (whole - expected).norm()


def test_a_head_of_the_users_own_is_refused_before_and_after_freezing(tmp_path):
    qnn, x = small_qnn()
    with pytest.raises(ValueError, match="its own head"):
        apply_uncert(freeze(qnn), head=nn.Linear(64, 3))
    apply_uncert(qnn, head=nn.Linear(64, 3))
    assert qnn(x).isfinite().all()
    for convert in freeze, lambda model: save(model, tmp_path / "model"):
        with pytest.raises(ValueError, match="its own head"):
            convert(qnn)


def test_a_frozen_network_without_blocks_and_a_wrong_block_are_refused():
    network = freeze(small_qnn()[0])
    with pytest.raises(ValueError, match="found no transformer blocks"):
        apply_uncert(IntegerNetwork(list(network)[:3]))
    with pytest.raises(ValueError, match=r"its blocks are blocks\.0, blocks\.1"):
        apply_uncert(network, blocks="blocks.2")


@every_form
def test_a_pruned_model_is_saved_pruned_unless_its_score_is_code(form, tmp_path):
    qnn, x = small_qnn()
    model, path = FORMS[form](qnn), tmp_path / "model.safetensors"
    with (
        apply_uncert(model, score=lambda tokens: tokens.sum((0, 3))),
        pytest.raises(ValueError, match=r"call handle.remove\(\) first"),
    ):
        save(model, path)
    assert not path.exists()
    for options in {}, {"head": fit_heads(model, [x]), "mode": "merge", "restore": False}:
        with apply_uncert(model, 0.5, **options):
            save(model, path)
            assert torch.equal(load(path)(x), model(x))
        assert not torch.equal(load(path)(x), model(x))


def test_a_pruned_network_reads_weights_that_are_loaded_later():
    qnn, x = small_qnn()
    network, other = freeze(qnn), freeze(qnn)
    apply_uncert(network, 0.5)
    for name in ("head", "blocks.1.attention.query"):
        other[name].weight = -other[name].weight
    network.load_state_dict(other.state_dict(), assign=True)
    apply_uncert(other, 0.5)
    assert torch.equal(network(x), other(x))


def test_the_energy_report_counts_the_scoring_and_its_window():
    qnn, x = small_qnn()
    snn = to_snn(freeze(qnn))
    whole = energy.estimate(snn, [x])
    apply_uncert(snn, 0.5)
    pruned = energy.estimate(snn, [x])
    spikes = snn.record(x)["blocks.1.uncert.codes"].sum().item() / len(x)
    scoring = pruned.layers["blocks.1.uncert.score"].operations
    assert scoring["synaptic"] == pytest.approx(spikes * 10)
    assert scoring["table"] == 15 * 12 * 10
    name = "blocks.1.attention.affinity"
    assert pruned.layers[name].dense_macs == whole.layers[name].dense_macs / 4
    assert pruned.latency_steps == whole.latency_steps + 15


def test_a_pruned_snn_runs_exactly_in_a_host():
    qnn, x = small_qnn()
    snn = to_snn(freeze(qnn))
    apply_uncert(snn, 0.5)
    net = need("lapis_snn.neurons.snntorch").ConvertedNetwork(snn)
    *_, logits = (net(x) for _ in range(net.steps))
    assert torch.equal(logits, snn(x))
