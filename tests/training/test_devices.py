"""Saving a device's memory, and not waiting for it. The meta device stands in for a GPU."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from lapis_snn.cli import _parser
from lapis_snn.datasets import load_split
from lapis_snn.training import Recipe, divergence, loop, train
from lapis_snn.training.evaluation import take
from lapis_snn.uncert import apply_uncert
from tests.training.test_loop import EVERYTHING, new_model


@pytest.fixture(scope="module")
def digits():
    return take(load_split("digits", train=True), 50)


def mlp(*between):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 16), *between, nn.Linear(16, 10))


def test_uneven_micro_batches_add_up_to_the_whole_batch(digits):
    whole, sizes = mlp(nn.Tanh()), []
    pieces = copy.deepcopy(whole)
    pieces.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    recipe = Recipe(epochs=1, mixup=2)
    (expected,) = train(whole, digits, recipe)
    (found,) = train(pieces, digits, dataclasses.replace(recipe, micro_batch_size=20))
    assert sizes == [17, 17, 16]
    assert found["loss"] == pytest.approx(expected["loss"])
    for ours, theirs in zip(pieces.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("case", ["plain", "amp", "prune", "merge", "spike_penalty"])
def test_activation_checkpointing_keeps_far_less_and_changes_no_bit(digits, case):
    def run(on):
        model, kept = new_model(), []
        model.blocks[0].mlp.append(nn.Dropout(0.2))
        recipe = dataclasses.replace(EVERYTHING, epochs=1, activation_checkpointing=on)
        if case in ("prune", "merge"):
            apply_uncert(model, keep=0.6, mode=case)
        if case == "spike_penalty":
            recipe = dataclasses.replace(recipe, spike_penalty=0.1)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        ):
            train(model, digits, recipe, amp=case == "amp")
        assert "forward" not in vars(model.blocks[0])
        return model.state_dict(), sum(kept)

    (expected, usual), (found, fewer) = run(False), run(True)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert fewer < usual / (2 if case == "spike_penalty" else 4)


def test_a_block_that_does_not_repeat_itself_is_not_checkpointed(digits):
    class Charging(nn.Linear):
        voltage = 0

        def forward(self, x):
            self.voltage += 1
            return (super().forward(x) + self.voltage).tanh()

    with pytest.raises(ValueError, match="Charging gives another result"):
        train(mlp(Charging(16, 16)), digits, Recipe(activation_checkpointing=True))


class Waits(TorchFunctionMode):
    """Counts the calls that wait for a GPU, and answers them as a healthy run would."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        if name in ("item", "tolist", "__bool__", "__float__", "__int__", "cpu", "new_tensor"):
            self.count += args[0].is_meta
            if args[0].is_meta and name != "new_tensor":
                return True
        return func(*args, **(kwargs or {}))


def test_an_epoch_waits_for_its_device_once_in_fifty_steps(digits, monkeypatch):
    monkeypatch.setattr(digits, "mirrored_labels", tuple(range(10)))
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).to("meta")
    recipe = dataclasses.replace(EVERYTHING, batch_size=5)
    run = loop._start(model, digits, recipe, {})
    with Waits() as waits:
        loop._train_epoch(run, model, None, digits, recipe, 0, 0, False, 0, False)
    assert waits.count == 1


def test_a_device_that_is_read_late_still_stops_before_the_next_checkpoint(
    digits, tmp_path, monkeypatch
):
    def as_on_a_gpu(model, device, epoch):
        return divergence.Watch(model, torch.device("cuda"), epoch)

    monkeypatch.setattr(loop, "Watch", as_on_a_gpu)
    recipe = Recipe(learning_rate=1e3, batch_size=5)
    with pytest.raises(FloatingPointError, match="not finite in epoch 1"):
        train(new_model(), digits, recipe, checkpoint=tmp_path / "run")
    assert list(tmp_path.iterdir()) == []


def test_a_process_touches_no_gpu_but_its_own(monkeypatch):
    touched = []
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    monkeypatch.setattr(
        torch, "zeros", lambda size, device: touched.append(device) or torch.ones(1)
    )
    _parser().parse_args(["demo", "--device", "cuda"])
    assert touched == [torch.device("cuda", 3)] * 2
