import copy
import pickle

import pytest
import torch

from lapis_snn.functional import first_spike_time
from lapis_snn.neurons.mixing import SpikeTimeAttention
from tests.hosts.hosts import for_snntorch, for_spikingjelly, random_spikes

AS_LAYOUT = {
    "TBNC": lambda x: x,
    "TBCN": lambda x: x.mT,
    "TBCHW": lambda x: x.mT.unflatten(3, (2, 3)),
}


def by_formula(q, k, v, heads, causal, normalize):
    """Attention with tau 3 and gain 4, one step and head at a time."""
    steps = []
    for t in range(len(v)):
        seen = t + 1 if causal else len(v)
        parts = first_spike_time(q[:seen]), first_spike_time(k[:seen]), v[t]
        mixed = []
        for q_head, k_head, v_head in zip(*(x.chunk(heads, -1) for x in parts), strict=True):
            affinity = torch.exp(-(q_head[:, :, None] - k_head[:, None]).abs().sum(-1) / 3)
            total = affinity.sum(-1, keepdim=True)
            ratio = (total / 2 ** total.log2().round()).detach() if normalize == "pow2" else 1
            mixed.append(4 * ratio * affinity / total @ v_head)
        steps.append(torch.cat(mixed, -1))
    return torch.stack(steps)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("normalize", ["pow2", "exact"])
def test_mixing_follows_the_formula_in_values_and_gradients(causal, normalize):
    inputs = [random_spikes(5, 2, tokens, 12).requires_grad_() for tokens in (7, 9, 9)]
    ours = SpikeTimeAttention(3, tau=3.0, causal=causal, normalize=normalize)(*inputs)
    expected = by_formula(*inputs, 3, causal, normalize)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(ours, expected)
    grads = (torch.autograd.grad(out, inputs, weights) for out in (ours, expected))
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", AS_LAYOUT)
@pytest.mark.parametrize("named", [False, True])
def test_every_layout_gives_the_same_spikes(host, layout, named):
    x, attention = random_spikes(4, 3, 6, 16), host.attention(16, 2)
    expected = attention(x)
    host.reset(attention)
    attention.layout = layout if named else None
    assert expected.any()
    assert torch.equal(attention(AS_LAYOUT[layout](x)), AS_LAYOUT[layout](expected))


@pytest.mark.parametrize("fire_once", [False, True])
@pytest.mark.parametrize("steps", [4, 16])
def test_the_first_batch_makes_it_fire_and_reaches_every_parameter(host, steps, fire_once):
    neurons = {"spikingjelly": for_spikingjelly.TTFSLIFNode, "snntorch": for_snntorch.TTFSLeaky}
    attention = host.attention(64, 2, *[neurons[host.name]] * fire_once)
    fired = []
    attention.proj.register_forward_pre_hook(lambda _, inputs: fired.append(inputs[0]))
    spikes = attention(random_spikes(steps, 4, 16, 64))
    assert fired[0].mean() > 0.001
    assert spikes.mean() > 0.01
    assert set(spikes.unique().tolist()) == {0, 1}
    assert (spikes.sum(0).max() == 1) == fire_once
    spikes.backward(torch.randn_like(spikes))
    assert all(parameter.grad.any() for parameter in attention.parameters())
    assert all(grad.any() for grad in attention.qkv.linear.weight.grad.chunk(3))


def settled(attention):
    """In eval mode, with the batch norms' statistics taken from random spikes."""
    for norm in attention.qkv.norm, attention.proj.norm:
        norm.momentum = 1.0
    attention(random_spikes(6, 3, 5, 16))
    return attention.eval()


@pytest.mark.parametrize("causal", [False, True])
def test_only_the_causal_form_ignores_later_steps(host, causal):
    attention, x = settled(host.attention(16, 2, causal=causal)), random_spikes(6, 3, 5, 16)
    outputs = []
    for window in x, torch.cat([x[:3], 1 - x[3:]]):
        host.reset(attention)
        outputs.append(attention(window)[:3])
    assert torch.equal(*outputs) == causal


@pytest.mark.parametrize("layout", AS_LAYOUT)
def test_causal_steps_equal_the_causal_window_after_each_reset(host, layout):
    whole = settled(host.attention(16, 2, causal=True))
    stepped = copy.deepcopy(host.attention(16, 2, causal=True, multi_step=False).eval())
    stepped.load_state_dict(whole.state_dict())
    for _ in range(2):
        x = AS_LAYOUT[layout](random_spikes(6, 3, 6, 16))
        host.reset(torch.nn.Sequential(whole, stepped))
        assert torch.equal(torch.stack([stepped(step) for step in x]), whole(x))


def test_masked_tokens_have_no_say(host):
    attention, x = settled(host.attention(16, 2)), random_spikes(6, 3, 5, 16)
    host.reset(attention)
    masked = attention(x, torch.tensor([True, True, True, False, False]))
    host.reset(attention)
    assert torch.equal(masked[:, :, :3], attention(x[:, :, :3]))


def test_it_survives_copies_other_batch_sizes_and_precisions(host):
    attention, x = host.attention(16, 2), random_spikes(4, 3, 5, 16)
    expected = attention(x)
    host.reset(attention)
    for twin in copy.deepcopy(attention), pickle.loads(pickle.dumps(attention)):
        assert torch.equal(twin(x), expected)
    for batch in 1, 0:
        host.reset(attention)
        assert attention(x[:, :batch]).shape == (4, batch, 5, 16)
    host.reset(attention)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert attention(x).any()
    host.reset(attention)
    # A mean of spikes can land exactly on a threshold, where rounding decides.
    assert (attention.double()(x.double()) != expected).float().mean() < expected.mean() / 2


def test_it_compiles(host):
    torch.compiler.reset()
    attention, x = host.attention(16, 2), random_spikes(2, 3, 5, 16)
    expected = attention(x)
    host.reset(attention)
    assert torch.equal(torch.compile(attention, backend="eager")(x), expected)


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"layout": "BTNC"}, (4, 2, 5, 16), 'unknown layout .BTNC.; pass layout="TBNC" or'),
        ({}, (4, 2, 16, 16), 'ambiguous.*pass layout="TBNC" or layout="TBCN"'),
        ({}, (2, 5, 16), "whole window.*stack the steps"),
        ({"layout": "TBCN"}, (4, 2, 5, 16), r"\[T, B, C, N\] with C = 16, got \[4, 2, 5, 16\]"),
        ({"num_heads": 3}, (4, 2, 5, 16), "3 heads; pass one of 1, 2, 4, 8, 16"),
        ({"num_heads": 0}, (4, 2, 5, 16), "whole number of at least 1"),
        ({}, (1, 2, 5, 16), "no timing; pass at least 2 steps"),
        ({"multi_step": False}, (2, 5, 16), "no timing.*causal=True"),
        ({"tau": 0}, (4, 2, 5, 16), "tau must be positive"),
        ({"normalize": "soft"}, (4, 2, 5, 16), "pow2"),
    ],
)
def test_bad_input_is_told_what_to_pass(host, options, shape, message):
    with pytest.raises(ValueError, match=message):
        host.attention(16, **options)(torch.zeros(shape))


def test_it_solves_key_value_recall_which_fails_without_it(host):
    from benchmarks.studies import recall

    model = recall.Recall(host.name, attends=True)
    assert recall.first_firing_rate(model) > 1
    assert recall.accuracy_after(model, batches=150) >= 95
    model.mask = torch.eye(recall.PAIRS + 1, dtype=torch.bool)
    tokens, answers = recall.draw(1000)
    assert (model(tokens).argmax(1) == answers).float().mean() < 0.2
