import dataclasses
import logging
import math

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations, prune

from lapis_snn.converters import freeze, quantize
from lapis_snn.datasets import Split, load_split
from lapis_snn.training import Recipe, evaluate, loop, train
from lapis_snn.training.augmentation import augment, mix
from lapis_snn.training.evaluation import hold_out, take
from lapis_snn.training.optimizers import learning_rate, orthogonalize
from tests.core.networks import small_vit

EVERYTHING = Recipe(
    epochs=3, batch_size=16, mixup=0.5, flip=True, shift=0.2, zoom=1.2, erase=0.3, averaging=0.9
)


@pytest.fixture(scope="module")
def digits():
    return take(load_split("digits", train=True), 50)


def new_model():
    torch.manual_seed(0)
    return small_vit(image_size=(8, 8), channels=1, classes=10, blocks=1)


def interrupt_at(step, monkeypatch, error=KeyboardInterrupt):
    def rate(recipe, now, steps):
        if now == step:
            raise error
        return learning_rate(recipe, now, steps)

    monkeypatch.setattr(loop, "learning_rate", rate)


@pytest.mark.parametrize("changes", [{}, {"optimizer": "adamw", "averaging": 0}])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    digits, tmp_path, monkeypatch, changes
):
    recipe, checkpoint = dataclasses.replace(EVERYTHING, **changes), tmp_path / "run"
    unbroken, resumed = new_model(), new_model()
    train(unbroken, digits, recipe)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at(6, patch)
        train(new_model(), digits, recipe, checkpoint=checkpoint)
    # Were the first epoch run again, this would stop it.
    interrupt_at(0, monkeypatch, AssertionError)
    history = train(resumed, digits, recipe, checkpoint=checkpoint, resume=True)
    assert [record["epoch"] for record in history] == [1, 2, 3]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


def test_a_dict_of_results_is_trained_and_scored_by_its_logits(digits):
    class Named(torch.nn.Sequential):
        def forward(self, x):
            return {"features": x, "logits": super().forward(x)}

    model = Named(new_model())
    train(model, digits, Recipe(epochs=1))
    x = torch.stack([image for image, _ in digits])
    right = model(x)["logits"].argmax(1) == digits.labels
    assert evaluate(model, digits) == (pytest.approx(right.float().mean().item()), 50)


def test_a_checkpoint_is_neither_overwritten_nor_resumed_with_other_settings(digits, tmp_path):
    checkpoint = tmp_path / "run"
    train(new_model(), digits, Recipe(epochs=1), checkpoint=checkpoint)
    with pytest.raises(ValueError, match="earlier run"):
        train(new_model(), digits, Recipe(epochs=1), checkpoint=checkpoint)
    with pytest.raises(ValueError, match="epochs was 1, seed was 0"):
        train(new_model(), digits, Recipe(epochs=2), seed=1, checkpoint=checkpoint, resume=True)


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(digits, tmp_path):
    model, checkpoint, good = new_model(), tmp_path / "run", []

    def spoil(module, inputs, logits):
        if checkpoint.exists():
            good.append(checkpoint.read_bytes())
            return logits * torch.nan
        return logits

    model.register_forward_hook(spoil)
    with pytest.raises(FloatingPointError, match="not finite in epoch 2"):
        train(model, digits, Recipe(epochs=3), checkpoint=checkpoint)
    assert good == [checkpoint.read_bytes()]


@pytest.mark.parametrize("amp", [False, True])
def test_training_lowers_the_loss_and_logs_each_epoch(digits, caplog, amp):
    with caplog.at_level(logging.INFO, "lapis_snn"):
        history = train(
            new_model(), digits, Recipe(epochs=12, batch_size=10), validation=digits, amp=amp
        )
    assert history[-1]["loss"] < history[0]["loss"] - 0.3
    assert len([line for line in caplog.messages if "validation accuracy" in line]) == 12


def test_the_result_of_averaging_is_the_moving_average(digits):
    model, seen = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)), []
    twin = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    twin.load_state_dict(model.state_dict())
    twin.register_forward_pre_hook(lambda module, x: seen.append(module[1].bias.detach().clone()))
    train(twin, digits, Recipe(epochs=2))
    train(model, digits, Recipe(epochs=2, averaging=0.05))
    torch.testing.assert_close(model[1].bias, 0.05 * seen[1] + 0.95 * twin[1].bias)


def test_the_learning_rate_rises_in_a_line_and_falls_in_a_cosine():
    rates = [learning_rate(Recipe(learning_rate=2, warmup=0.2), step, 10) for step in range(10)]
    assert rates == pytest.approx([1, 2] + [1 + math.cos(math.pi * n / 8) for n in range(8)])


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_keeps_the_directions_and_evens_their_sizes(shape):
    matrix = torch.randn(shape)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    sizes = left.T @ orthogonalize(matrix) @ right.T
    assert ((sizes.diagonal() - 1).abs() < 0.35).all()
    assert (sizes - sizes.diagonal().diag()).abs().max() < 1e-3


def test_flips_and_shifts_move_whole_pixels():
    x = torch.zeros(300, 1, 8, 16)
    x[:, 0, 3, 2] = 5
    moved = augment(x, Recipe(flip=True, shift=1 / 8), np.random.default_rng(0), events=True)
    assert moved.flatten(1).sum(1).tolist() == [5] * 300
    places = {tuple(place) for place in moved.nonzero()[:, 2:].tolist()}
    assert places == {(row, c) for row in (2, 3, 4) for c in (*range(5), *range(11, 16))}


def test_mixup_blends_inputs_and_labels_with_the_same_partner():
    labels = torch.arange(4)
    blended, share = mix(torch.eye(4), 2.0, np.random.default_rng(0))
    entropy = -share * math.log(share) - (1 - share) * math.log(1 - share)
    found = loop._loss(blended.clamp(min=1e-12).log(), labels, labels.roll(1), share, 0)
    assert found.item() == pytest.approx(entropy, rel=1e-4)


def test_nan_logits_count_as_wrong_and_the_mode_is_kept(digits):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    model[1].weight.data.zero_()
    model[1].bias.data = torch.eye(10)[3]
    assert evaluate(model, digits) == ((digits.labels == 3).sum().item() / 50, 50)
    model[1].bias.data[3] = torch.nan
    assert evaluate(model, digits).accuracy == 0
    assert model.training


def test_a_part_of_a_sorted_set_holds_every_class(digits):
    ordered = type(digits)(digits, digits.labels.argsort())
    assert len(take(ordered, 25).labels.unique()) == 10
    rest, held = hold_out(ordered, 25)
    assert len(held.labels.unique()) == 10
    assert len({tuple(x.flatten().tolist()) for part in (rest, held) for x, _ in part}) == 50


@pytest.mark.parametrize("change", [{"epochs": 0}, {"averaging": 1}, {"mixup": math.nan}])
def test_a_bad_recipe_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Recipe(**change)


@pytest.mark.parametrize("run", [evaluate, lambda model, split: train(model, split, Recipe())])
def test_an_output_that_is_not_one_logit_a_class_is_refused(digits, run):
    with pytest.raises(ValueError, match=r"gave \[50, 10, 1, 1\].*logits \[50, 10\]"):
        run(torch.nn.Conv2d(1, 10, 8), digits)
    with pytest.raises(ValueError, match=r"gave \[50, 4\].*logits \[50, 10\]"):
        run(small_vit(image_size=(8, 8), channels=1, classes=4), digits)


def test_a_run_that_cannot_work_says_why(digits):
    with pytest.raises(ValueError, match="train a QNN"):
        train(freeze(new_model()), digits, Recipe())
    one_token = small_vit(image_size=(8, 8), channels=1, classes=10, halvings=3)
    with pytest.raises(ValueError, match="batch size of at least 3"):
        train(one_token, digits, Recipe(batch_size=1))
    with pytest.raises(FloatingPointError, match="lower the learning rate"):
        train(new_model(), digits, Recipe(learning_rate=1e3, batch_size=2))


def test_settings_from_numpy_are_checkpointed_and_resumed(digits, tmp_path):
    recipe, options = Recipe(epochs=np.int64(1)), {"checkpoint": tmp_path / "run", "resume": True}
    history = train(new_model(), digits, recipe, seed=np.int64(3), **options)
    assert train(new_model(), digits, Recipe(epochs=1), seed=3, **options) == history


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_model_with_pruning_masks_trains_and_stays_pruned(digits, optimizer, tmp_path):
    model = new_model()
    pruned = [model.blocks[0].mlp.expand.linear, model.head]
    before = [prune.l1_unstructured(layer, "weight", 0.5).weight.detach() for layer in pruned]
    parametrizations.weight_norm(model.blocks[0].mlp.contract.linear)
    recipe = Recipe(epochs=2, optimizer=optimizer, averaging=0.9)
    train(model, digits, recipe, checkpoint=tmp_path / "run")
    for layer, old in zip(pruned, before, strict=True):
        new = prune.remove(layer, "weight").weight
        assert torch.equal(new != old, old != 0)


def test_samples_that_are_augmented_anew_each_time_still_resume(digits, tmp_path):
    class Noisy(type(digits)):
        _fingerprint = Split._fingerprint

        def _sample(self, index):
            return super()._sample(index) + torch.rand(self.shape)

    noisy, options = (
        Noisy(digits, torch.arange(8)),
        {"checkpoint": tmp_path / "run", "resume": True},
    )
    model = new_model()
    history = train(model, noisy, Recipe(epochs=1), **options)
    assert train(model, noisy, Recipe(epochs=1), **options) == history


@pytest.mark.parametrize("spike_penalty", [0, 0.1])
@pytest.mark.parametrize(
    "finish",
    [lambda x: x.softmax(1), lambda x: {"shares": x.softmax(1), "logits": x}],
    ids=["softmax", "both"],
)
def test_a_qnn_that_ends_in_a_softmax_has_the_loss_of_its_logits(digits, finish, spike_penalty):
    class Model(torch.nn.Module):
        def __init__(self, finish):
            super().__init__()
            torch.manual_seed(0)
            self.head, self.finish = torch.nn.Linear(64, 10), finish

        def forward(self, x):
            return self.finish(self.head(x.flatten(1)))

    x = torch.stack([digits[at][0] for at in range(len(digits))])
    recipe = Recipe(epochs=2, spike_penalty=spike_penalty)
    found, expected = (
        [record["loss"] for record in train(quantize(Model(each), [x]), digits, recipe)]
        for each in (finish, lambda x: x)
    )
    assert found == pytest.approx(expected, rel=1e-4)
