"""Token reduction in what `quantize` makes of a transformer, in all three forms."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn

from lapis_snn import apply_uncert, energy, load, save
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.uncert import find_handle, fit_heads, search
from tests.support import need, outputs
from tests.uncert import formula

FORMS = {"QNN": copy.deepcopy, "integer": freeze, "SNN": lambda qnn: to_snn(freeze(qnn))}
every_form = pytest.mark.parametrize("form", FORMS)
every_way = pytest.mark.parametrize(
    ("mode", "restore"), [("prune", True), ("prune", False), ("merge", True), ("merge", False)]
)
DIM, PATCHES = 16, 12
SPARSE = (("signed", True), ("sparsity", 0.2))


class Transformer(nn.Module):
    """On 3 x 4 patches. Its layers' names say nothing of what they are."""

    def __init__(self, ending="class", special=1, norm_first=True, places=True):
        super().__init__()
        self.ending, self.special = ending, special
        self.a = nn.Conv2d(2, DIM, 2, 2)
        self.b = nn.Parameter(torch.randn(1, special, DIM))
        self.c = nn.Parameter(places * torch.randn(1, PATCHES, DIM) / 2)
        self.d = nn.ModuleList(
            nn.TransformerEncoderLayer(DIM, 2, 32, 0, "gelu", 1e-5, True, norm_first)
            for _ in range(3)
        )
        self.e, self.f = nn.LayerNorm(DIM), nn.Linear(DIM, 5)
        for layer in self.d:
            layer.self_attn.in_proj_weight.data *= 1.5

    def forward(self, x):
        x = self.a(x).flatten(2).transpose(1, 2) + self.c
        if self.special:
            parts = [self.b.expand(x.shape[0], -1, -1), x]
            x = torch.cat(parts[::-1] if self.ending == "last" else parts, 1)
        for layer in self.d:
            x = layer(x)
        if self.ending == "pool first":
            return self.f(self.e(x[:, self.special :].mean(1)))
        x = self.e(x)
        if self.ending == "tokens":
            return x
        if self.ending == "flat":
            return self.f(x.flatten(1)[:, -DIM:])
        return self.f(x.mean(1) if self.ending == "mean" else x[:, -(self.ending == "last")])


@functools.cache
def converted(attention="lapis", normalize="exact", coding=(), **options):
    torch.manual_seed(0)
    model, x = Transformer(**options).eval(), torch.randn(24, 2, 6, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        qnn = quantize(model, [x], 127, attention=attention, normalize=normalize, **dict(coding))
    return model, qnn.requires_grad_(False), x[:6]


def in_order(tokens):
    return -torch.arange(tokens.shape[2]).expand(tokens.shape[1], -1)


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@every_form
@pytest.mark.parametrize("restore", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"special": 3},
        {"ending": "last", "norm_first": False},
        {"ending": "mean", "special": 0},
        {"ending": "pool first"},
    ],
)
def test_pruning_does_what_the_float_model_does_with_those_tokens(options, restore, form):
    model, qnn, x = converted("dot", **options)
    pruned, network = copy.deepcopy(model), FORMS[form](qnn)
    special = range(12, 13) if model.ending == "last" else range(model.special)
    first = 0 if model.ending == "last" else model.special
    chosen = sorted([*special, *range(first, first + 3)])

    def only_chosen(stream):
        found = model.d[1](stream[:, chosen])
        return stream.index_copy(1, torch.tensor(chosen), found) if restore else found

    pruned.d[1].forward = only_chosen
    with torch.no_grad():
        rounding = error(network(x), model(x))
    handle = apply_uncert(network, 0.25, score=in_order, blocks=1, restore=restore)
    assert handle.blocks == ("d.1",)
    assert handle.kept(x)["d.1"].tolist() == [[[1, 1, 1, 0], [0] * 4, [0] * 4]] * 6
    with torch.no_grad():
        assert error(network(x), pruned(x)) < rounding + error(model(x), pruned(x)) / 6


@every_way
@pytest.mark.parametrize(
    ("score", "options"),
    [
        ("attention", {"special": 3}),
        ("attention", {"attention": "dot", "ending": "mean", "special": 0}),
        ("difference", {"attention": "dot", "ending": "last", "norm_first": False}),
        ("uncert", {"attention": "dot", "ending": "mean", "special": 0}),
        ("attention", {"coding": SPARSE}),
        ("uncert", {"coding": SPARSE, "ending": "mean", "special": 0}),
    ],
)
def test_the_snn_equals_the_integer_network_whose_scores_are_integers(
    score, options, mode, restore
):
    _, qnn, x = converted(**options)
    qnn = copy.deepcopy(qnn)
    apply_uncert(qnn, [0.7, 0.5], score=score, mode=mode, restore=restore, blocks=[0, 2])
    integer_net = freeze(qnn)
    snn = to_snn(integer_net)
    assert find_handle(snn).keep == (0.7, 0.5)
    kept = find_handle(snn).kept(x)
    assert [int(mask[0].sum()) for mask in kept.values()] == [8, 6 if restore else 4]
    assert (kept["d.0"] == find_handle(qnn).kept(x)["d.0"]).float().mean() > 0.9
    assert verify(integer_net, snn, [x]).mismatches == 0
    snn.event_driven = False
    assert verify(integer_net, snn, [x[:1]]).mismatches == 0
    for node, value in integer_net.trace(x):
        assert value.shape[1:] == node.shape
        assert node.name == "logits" or value.long().abs().max() <= node.bound, node.name
        assert value.is_floating_point() == (node.name == "logits")
    alike = (kept["d.2"] == find_handle(qnn).kept(x)["d.2"]).flatten(1).all(1)
    assert compare(qnn, integer_net, [x[alike]]).error < 0.2


@every_form
@pytest.mark.parametrize("restore", [True, False])
@pytest.mark.parametrize(
    "options", [{"normalize": "pow2"}, {"attention": "dot", "ending": "tokens"}]
)
def test_merging_equal_tokens_loses_nothing_as_each_counts_for_all_it_holds(options, restore, form):
    _, qnn, x = converted(places=False, **options)
    network = FORMS[form](qnn)
    # Three kinds of patch: the first three, and then nine more of the first kind.
    image = x[:, :, :2, :2].repeat(1, 1, 3, 4)
    image[:, :, :2, :6] = x[:, :, :2, :6]
    whole, settings = network(image), {"score": in_order, "blocks": [0, 1], "restore": restore}
    with apply_uncert(network, [0.5, 0.5], mode="merge", **settings):
        assert error(network(image), whole) < 0.01
    with apply_uncert(network, [0.25, 1], **settings):
        pruned = network(image)
    assert error(pruned.view(6, -1)[:, :5], whole.view(6, -1)[:, :5]) > 0.05


@every_form
def test_attention_keeps_what_the_class_token_looks_at(form):
    model, qnn, x = converted("dot", special=3)
    with torch.no_grad():
        tokens = torch.cat([model.b.expand(6, -1, -1), model.a(x).flatten(2).mT + model.c], 1)
        _, weights = model.d[0].self_attn(*[model.d[0].norm1(tokens)] * 3)
    kept = (
        apply_uncert(FORMS[form](qnn), 0.5, score="attention", blocks=0).kept(x)["d.0"].flatten(1)
    )
    looks = weights[:, 0, 3:]
    assert (looks.where(kept, 1).amin(1) > 0.95 * looks.where(~kept, 0).amax(1)).all()


@every_form
@pytest.mark.parametrize("fitted", [False, True])
def test_a_pruned_network_is_saved_with_its_pruning(form, fitted, tmp_path):
    _, qnn, x = converted(special=3)
    network = FORMS[form](qnn)
    whole = network(x)
    score = {"head": fit_heads(network, [x])} if fitted else {"score": "random"}
    apply_uncert(network, [0.5, 0.7], mode="merge", restore=False, blocks=[2, 0], **score)
    save(network, tmp_path / "pruned")
    torch.manual_seed(1)
    loaded = load(tmp_path / "pruned")
    assert torch.equal(loaded(x), network(x)) and not torch.equal(loaded(x), whole)
    assert find_handle(loaded).keep == (0.7, 0.5)
    find_handle(loaded).remove()
    assert torch.equal(loaded(x), whole)


@every_form
def test_a_head_that_saw_only_the_class_token_warns_and_a_fitted_one_does_not(form):
    _, qnn, x = converted(special=3)
    network = FORMS[form](qnn)
    with pytest.warns(UserWarning, match="only ever read its class token.*fit_heads"):
        apply_uncert(network).remove()
    heads = fit_heads(qnn, [x])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        kept = apply_uncert(network, 0.5, head=heads, blocks=0).kept(x)["d.0"]
    name = next(x for x in qnn.names if x.startswith("d.0") and x.endswith(".codes"))
    z = qnn[name].codes(outputs(qnn, x)[name])[:, 3:] - qnn[name].coding.silent
    scores = formula.scores(heads["d.0"](formula.views(z, 127) - formula.views(-z, 127)))
    lowest_kept = scores.where(kept.flatten(1), 9).amin(1)
    assert (lowest_kept > scores.where(~kept.flatten(1), 0).amax(1) - 0.005).all()


@every_form
@pytest.mark.parametrize(
    "options", [{"special": 3}, {"ending": "mean", "special": 0}, {"ending": "pool first"}]
)
def test_a_networks_own_head_reads_a_token_as_if_all_were_like_it(options, form):
    model, qnn, x = converted("dot", **options)
    seen = []

    def note(tokens, logits):
        seen.append(logits[-1])
        return in_order(tokens)

    network = FORMS[form](qnn)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        apply_uncert(network, 0.5, score=note, blocks=0)
    # The ranges were chosen for a mean or a class token, so larger values are clipped.
    with torch.no_grad():
        network(x)
        expected = model.f(model.e(model.a(x).flatten(2).mT + model.c))
    assert torch.corrcoef(torch.stack([seen[0].flatten(), expected.flatten()]))[0, 1] > 0.75


def test_a_fitted_head_predicts_the_models_logits_on_new_samples():
    _, qnn, _ = converted("dot", ending="mean", special=0)
    heads, x = fit_heads(qnn, torch.randn(400, 2, 6, 8).split(100)), torch.randn(100, 2, 6, 8)
    name = next(x for x in qnn.names if x.startswith("d.2") and x.endswith(".codes"))
    predicted = heads["d.2"](
        qnn[name].codes(outputs(qnn, x)[name]).mean(1) - qnn[name].coding.silent
    )
    assert error(predicted - qnn(x).mean(0), qnn(x) - qnn(x).mean(0)) < 0.6
    assert find_handle(qnn) is None


@every_form
def test_a_head_reads_on_and_off_spikes_as_they_arrive(form):
    _, qnn, x = converted(coding=SPARSE, ending="mean", special=0)
    heads = fit_heads(qnn, [x])
    name = next(x for x in qnn.names if x.startswith("d.0") and x.endswith(".codes"))
    z = qnn[name].codes(outputs(qnn, x)[name]) - 127
    assert z.min() < 0 < z.max()
    arrived = formula.views(z, 127) - formula.views(-z, 127)
    scores = formula.scores(heads["d.0"](arrived))
    kept = apply_uncert(FORMS[form](qnn), 0.5, head=heads, blocks=0).kept(x)["d.0"].flatten(1)
    assert (scores.where(kept, 9).amin(1) > scores.where(~kept, 0).amax(1) - 0.002).all()


@every_form
def test_what_cannot_be_done_is_refused_with_a_way_out(form):
    network = FORMS[form](converted("dot", ending="flat")[1])
    with pytest.raises(ValueError, match=r"head=fit_heads\(model, batches\)"):
        apply_uncert(network)
    with pytest.raises(ValueError, match=r'needs each in its place.*mode="merge"'):
        apply_uncert(network, score="attention", restore=False)
    with pytest.raises(ValueError, match="keep lists 3 shares for 2 blocks"):
        apply_uncert(network, [0.5] * 3, score="attention")
    assert find_handle(network) is None and network.layers == network.own_layers
    apply_uncert(network, score="attention", restore=False, mode="merge")
    assert network(torch.randn(2, 2, 6, 8)).shape == (2, 5)


def test_attention_with_a_mask_is_left_alone_by_name():
    class Causal(Transformer):
        def forward(self, x):
            x = self.d[0](self.a(x).flatten(2).transpose(1, 2))
            return self.f(self.d[1](x, torch.ones(12, 12).triu(1).bool()).mean(1))

    qnn = quantize(Causal().eval(), [torch.randn(8, 2, 6, 8)], 127, attention="dot")
    for network in qnn, freeze(qnn):
        handle = apply_uncert(network, score="difference", blocks="all")
        assert handle.blocks == ("d.0",) and "in its place" in str(*handle.skipped.values())


@pytest.mark.parametrize("signed", [False, True])
def test_a_merged_snn_takes_less_energy_and_runs_exactly_in_a_host(signed):
    _, qnn, x = converted(special=3, coding=(("signed", signed),))
    snn = to_snn(freeze(qnn))
    whole = energy.estimate(snn, [x]).total
    apply_uncert(snn, 0.25, mode="merge", score="attention", restore=False, blocks=0)
    fewer = energy.estimate(snn, [x]).total
    # 6 of 15 tokens remain. Signed ladders have twice the rungs, whose reads no token changes.
    assert fewer.operations["synaptic"] < 0.5 * whole.operations["synaptic"]
    assert fewer.picojoules < (0.7 if signed else 0.65) * whole.picojoules
    net = need("lapis_snn.neurons.snntorch").ConvertedNetwork(snn)
    *_, logits = (net(x[:1]) for _ in range(net.steps))
    assert torch.equal(logits, snn(x[:1]))


@pytest.mark.parametrize("budget", [0.85, 0.6])
def test_the_search_meets_its_budget_by_a_count_from_the_layers_sizes(budget):
    qnn, x = formula.small_qnn()
    choice = search(qnn, [x], budget, score="difference", mode="prune", restore=True)
    with apply_uncert(qnn, **choice.options) as handle:
        kept = {name: int(mask[0].sum()) for name, mask in handle.kept(x).items()}

    def macs(*tokens):
        stem_and_head = 48 * 9 * 64 + 12 * 9 * 64**2 + 64 * 10
        return stem_and_head + sum(n * 8 * 64**2 + 2 * n**2 * 64 for n in tokens)

    share = macs(kept.get("blocks.0", 12), kept.get("blocks.1", 12)) / macs(12, 12)
    assert budget - 0.07 < share <= budget and choice.operations == pytest.approx(share)


def test_the_search_reports_what_its_choice_loses():
    _, qnn, x = converted(special=3)
    network = freeze(qnn)

    def synaptic_additions():
        spikes = to_snn(network).record(x[:1])
        layers = (node for node in network if node.role == "linear")
        return sum(spikes[node.inputs[0]].abs().sum() * len(node.weight) for node in layers)

    whole, expected = synaptic_additions(), network(x).softmax(1)
    choice = search(network, [x], 0.7, score=["attention", "random"], restore=False, seed=0)
    assert find_handle(network) is None
    with apply_uncert(network, **choice.options):
        assert 0.6 < choice.operations <= 0.7 and 0.5 < synaptic_additions() / whole < 0.75
        lost = nn.functional.kl_div(network(x).log_softmax(1), expected, reduction="batchmean")
    assert choice.divergence == pytest.approx(lost.item(), abs=1e-5)
    narrower = search(
        network, [x], 0.7, score=choice.score, mode=choice.mode, blocks=[0], restore=False, seed=0
    )
    assert narrower.blocks == ("d.0",) and choice.divergence <= narrower.divergence
    with pytest.raises(ValueError, match=r"no setting meets a budget of 0\.01.*allow more"):
        search(network, [x], 0.01, score="attention", mode="prune", restore=True)
    with pytest.raises(ValueError, match="share of the operations"):
        search(network, [x], 5e6)


def timm_model(name, **options):
    return need("timm").create_model(name, img_size=32, num_classes=5, **options)


def dinov2_with_registers():
    transformers = need("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Dinov2WithRegistersConfig(**sizes, image_size=32, patch_size=8)
    return transformers.Dinov2WithRegistersForImageClassification(config)


SMALL = {"patch_size": 8, "embed_dim": 16, "depth": 2, "num_heads": 2}


@pytest.mark.parametrize(
    ("make", "special"),
    [
        (lambda: timm_model("deit_tiny_distilled_patch16_224", **SMALL), 2),
        (lambda: timm_model("vit_tiny_patch16_224", global_pool="avg", reg_tokens=2, **SMALL), 3),
        (dinov2_with_registers, 5),
    ],
    ids=["DeiT", "pooled ViT", "DINOv2"],
)
def test_the_class_and_register_tokens_of_real_architectures_stay(make, special):
    model, x = make().eval(), torch.randn(8, 3, 32, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        qnn = quantize(model, [x], 63)
    for mode, restore in ("prune", False), ("merge", False), ("merge", True):
        options = {"mode": mode, "restore": restore, "score": "attention", "blocks": "all"}
        with apply_uncert(qnn, 0.5, **options) as handle:
            network = freeze(qnn)
            assert handle.kept(x)[handle.blocks[0]].shape == (8, 4, 4)
        tokens = [node.shape[0] for node in network if type(node).__name__ == "Mix"]
        assert tokens == [special + 8, special + (8 if restore else 4)]
        assert verify(network, to_snn(network), [x[:2]]).mismatches == 0
