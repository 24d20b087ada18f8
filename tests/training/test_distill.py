import copy

import pytest
import torch
from torch import nn

from lapis_snn import energy, load, save
from lapis_snn.converters import compare, freeze, quantize, to_snn, verify
from lapis_snn.converters.passes.count_silence import Traffic
from lapis_snn.datasets import load_split
from lapis_snn.nn import Quantizer
from lapis_snn.training import Recipe, distill, train
from lapis_snn.training.checkpoints import Run
from lapis_snn.training.distillation import shorten_window
from lapis_snn.training.evaluation import take
from lapis_snn.training.heads import fitted_to_classes
from lapis_snn.training.optimizers import make_optimizers, update
from lapis_snn.training.student import Student
from lapis_snn.uncert import apply_uncert, find_handle
from tests.core.networks import ClassTokenTransformer, small_vit
from tests.support import outputs


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(6, 16), nn.Linear(16, 4)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x):
        x = self.embed(x)
        return self.head(x + self.mlp(x))


@pytest.fixture
def model():
    return Residual().eval()


@pytest.fixture
def x():
    return torch.randn(1024, 6)


@pytest.mark.parametrize("amp", [False, True])
def test_it_comes_nearer_to_the_teacher_on_other_samples_and_changes_neither(model, x, amp):
    qnn, unseen = quantize(model, [x], window=63), [torch.randn(512, 6)]
    with torch.no_grad():
        qnn["mlp.3"].weight.mul_(0.3)
    before = copy.deepcopy([qnn.state_dict(), model.state_dict()])
    with torch.no_grad():
        trained = distill(qnn, model, iter(x.split(32)), epochs=3, learning_rate=0.05, amp=amp)
    assert compare(model, trained, unseen).error < compare(model, qnn, unseen).error / 2
    torch.testing.assert_close([qnn.state_dict(), model.state_dict()], before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("bits", "rate"), [(8, 0.0004), (6, 0.0012)])
def test_coarser_weights_learn_at_a_higher_rate(model, x, bits, rate):
    qnn = quantize(model, [x], window=15, weight_bits=bits)
    # Adam's first step moves every parameter by the rate, and that of a logarithm is not scaled.
    moved = distill(qnn, model, [x])["add.codes"].log_step - qnn["add.codes"].log_step
    assert abs(moved.item()) == pytest.approx(rate, rel=0.01)


def test_the_loss_is_the_relative_error_of_the_results_the_heads_input_and_the_stream(model, x):
    qnn = quantize(model, [x], window=7)
    values = outputs(qnn, x)
    stream = model.embed(x) + model.mlp(model.embed(x))
    sizes = stream.square().mean(1)
    errors = [((values[k] - stream).square().mean(1) / sizes).mean() for k in ("add", "add.codes")]
    errors.append((qnn(x) - model(x)).square().mean() / model(x).square().mean())
    torch.testing.assert_close(Student(qnn, model, x, 2.0, 0.0)(x)[1], 2 * sum(errors))


def test_a_heavier_penalty_leaves_fewer_spikes_and_the_snn_stays_exact(model, x):
    qnn, spikes = quantize(model, [x], window=31), []
    for penalty in (0, 0.3, 3):
        trained = distill(qnn, model, x.split(32), spike_penalty=penalty, learning_rate=0.05)
        spikes.append(energy.estimate(freeze(trained), [x]).total.spikes)
    assert spikes[0] > 1.1 * spikes[1] > 1.2 * spikes[2]
    assert compare(trained, freeze(trained), [x]).error < 0.05
    assert verify(freeze(trained), to_snn(freeze(trained)), [x[:32]])


def share_of_additions(qnn, x):
    total = energy.estimate(freeze(qnn), [x]).total
    return total.operations["synaptic"] / total.dense_macs


def test_training_reaches_a_sparsity_and_wins_back_some_of_what_it_loses(model, x):
    untrained, unseen = quantize(model, [x], 31, sparsity=0.7), torch.randn(1024, 6)
    options = {"epochs": 4, "sparsity": 0.7, "learning_rate": 0.02}
    trained = distill(quantize(model, [x], 31, input_window=31), model, x.split(32), **options)
    assert 0.26 < share_of_additions(trained, unseen) < 0.32
    errors = [compare(model, qnn, [unseen]).error for qnn in (trained, untrained)]
    assert errors[0] < 0.9 * errors[1]


def test_without_a_sparsity_training_keeps_what_the_qnn_has(model, x):
    qnn = quantize(model, [x], 63, sparsity=0.6)
    trained = distill(qnn, model, x.split(32), windows=(63, 15), learning_rate=0.05)
    assert share_of_additions(trained, x) == pytest.approx(share_of_additions(qnn, x), abs=0.03)


def test_a_lapis_vit_that_was_trained_sparse_is_saved_and_loaded_whole(tmp_path):
    digits = take(load_split("digits", train=True), 32)
    images = torch.stack([image for image, _ in digits])
    vit, new = (small_vit(image_size=(8, 8), channels=1, classes=10, blocks=1) for _ in range(2))
    train(vit, digits, Recipe(epochs=1, sparsity=0.4))
    assert any(x.any() for name, x in vit.named_buffers() if name.endswith("dead_zone"))
    save(vit, tmp_path / "vit")
    new.load_state_dict(vit.state_dict())
    for other in load(tmp_path / "vit"), new.eval():
        assert torch.equal(other(images), vit(images))


def test_a_state_dict_brings_its_dead_zones_and_spared_tokens():
    sparse, plain = Quantizer(7, channels=(2,)), Quantizer(7, channels=(2,))
    sparse.set_grid(torch.ones(2), torch.zeros(2))
    sparse.set_dead_zone(torch.tensor([1, 3]), spared_tokens=1)
    plain.load_state_dict(sparse.state_dict())
    assert plain(torch.full((1, 2, 2), 2.0)).tolist() == [[[2, 2], [2, 0]]]


def test_a_new_head_keeps_the_token_reduction():
    digits = take(load_split("digits", train=True), 32)
    images = torch.stack([image for image, _ in digits])
    qnn = quantize(small_vit(image_size=(8, 8), channels=1, classes=4, blocks=1), [images], 15)
    blocks = apply_uncert(qnn, keep=0.5).blocks
    fitted = fitted_to_classes(qnn, digits, progress=False)
    assert fitted(images).shape == (32, 10)
    assert (find_handle(fitted).keep, find_handle(fitted).blocks) == (0.5, blocks)


@pytest.mark.filterwarnings("ignore:this model's head has only ever read")
@pytest.mark.parametrize("mode", ["prune", "merge"])
def test_a_qnn_with_fewer_tokens_distils_to_a_sparsity_and_a_shorter_window(mode, tmp_path):
    model, x = ClassTokenTransformer().eval(), torch.randn(32, 9, 6)
    apply_uncert(qnn := quantize(model, [x], 31, input_window=31), keep=0.6, mode=mode)
    trained = distill(qnn, model, [x], windows=[7], sparsity=0.5)
    save(trained, tmp_path / "qnn")
    assert torch.equal(load(tmp_path / "qnn")(x), trained(x))
    find_handle(trained).remove()
    with torch.no_grad():
        assert 0.5 <= Traffic(trained, x).sparsity < 0.52


def test_a_sparse_run_resumes_to_the_weights_of_an_unbroken_one(tmp_path, monkeypatch):
    digits = take(load_split("digits", train=True), 128)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.GELU(), nn.Linear(48, 10))
    images = torch.stack([image for image, _ in digits])
    qnn, recipe = quantize(model, [images], 15), Recipe(epochs=3, batch_size=16, sparsity=0.7)
    unbroken, broken, resumed = (copy.deepcopy(qnn) for _ in range(3))
    train(unbroken, digits, recipe)
    write = Run.write

    def write_and_stop(*args):
        write(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "write", write_and_stop)
        train(broken, digits, recipe, checkpoint=tmp_path / "run")
    train(resumed, digits, recipe, checkpoint=tmp_path / "run", resume=True)
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    assert share_of_additions(resumed, images) < 0.32


@pytest.mark.parametrize("attention", ["lapis", "dot"])
def test_a_shorter_window_keeps_what_attention_computes(attention, tmp_path):
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        model.self_attn.in_proj_weight.mul_(2)
    x = torch.randn(64, 5, 8)
    qnn = quantize(model, [x], window=252, input_window=255, attention=attention)
    short = copy.deepcopy(qnn)
    shorten_window(short, 63)
    save(short, tmp_path / "qnn")
    integer_net = freeze(load(tmp_path / "qnn"))
    assert {getattr(layer, "window", 63) for layer in short.steps[1:]} == {63}
    assert short["input"].window == 255
    assert compare(qnn, integer_net, [x]).error < 0.08
    assert verify(integer_net, to_snn(integer_net), [x[:4]])


def test_a_scaled_step_is_the_same_share_of_large_and_small_weights():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    for layer, size in zip(model, (2**-10, 2**3), strict=True):
        nn.init.constant_(layer.weight, size).grad = torch.ones(4, 4)
    recipe = Recipe(optimizer="scaled-adamw", weight_decay=0, layer_decay=1 / 4)
    update(make_optimizers(model, recipe), 0.01)
    # Adam's first step is its rate, and the first of two tensors lies half-way down the decay.
    shares = [model[0].weight[0, 0].item() * 2**10, model[1].weight[0, 0].item() / 2**3]
    assert shares == pytest.approx([0.995, 0.99])


def test_a_lapis_vit_learns_from_a_teacher_and_is_saved_with_its_shorter_window(tmp_path):
    teacher, x = small_vit(window=31), torch.randn(256, 2, 6, 5)
    student = copy.deepcopy(teacher)
    student.blocks[0].mlp.contract.norm.bias.data += 1
    trained = distill(student, teacher, x.split(16), epochs=2, windows=[15], learning_rate=0.1)
    assert compare(teacher, trained, [x]).error < 0.7 * compare(teacher, student, [x]).error
    save(trained, tmp_path / "vit")
    assert torch.equal(load(tmp_path / "vit")(x), trained(x)) and freeze(trained).window == 15


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"windows": (31,)}, "must fall from the QNN's own, which is 15"),
        ({"windows": (7, 11)}, "must fall"),
        ({"teacher": nn.Linear(6, 5)}, r"teacher gives results shaped \[\[5\]\]"),
        ({"qnn": nn.Linear(6, 4)}, "QNN that quantize made"),
        ({"batches": []}, "holds no sample"),
        ({"spike_penalty": -1}, "spike_penalty must be at least 0"),
        ({"sparsity": 1.5}, "55% is 0"),
        ({"epochs": 0}, "epochs"),
    ],
)
def test_bad_arguments_are_refused(changes, message, model, x):
    arguments = {"qnn": quantize(model, [x[:64]], 15), "teacher": model, "batches": [x]}
    with pytest.raises(ValueError, match=message):
        distill(**arguments | changes)
