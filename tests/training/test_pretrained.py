"""``train --from`` on small random models, saved as their libraries save them."""

import json

import pytest
import timm
import torch
import transformers
from torch import nn

from lapis_snn import load, save
from lapis_snn.cli import main
from lapis_snn.converters import freeze, load_pretrained, quantize, to_snn, verify
from lapis_snn.converters.passes import fit_attention
from lapis_snn.datasets import load_split
from lapis_snn.training import loop, stages
from lapis_snn.training.heads import Classifier, fit_head
from tests.cli.test_commands import write_digits
from tests.training.test_processes import launch

TRAIN = "train --data digits --limit 160 --from"


@pytest.fixture(autouse=True)
def quickly_in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fit_attention, "_UPDATES", 5)


@pytest.fixture
def figures(capsys):
    def run(command):
        assert main([*command.split(), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A classifier of 8 x 8 grey images into two classes."""
    folder = tmp_path_factory.mktemp("vit")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    images = {"image_size": 8, "patch_size": 4, "num_channels": 1}
    config = transformers.ViTConfig(num_hidden_layers=1, initializer_range=0.2, **sizes, **images)
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    processor = {"size": {"height": 8, "width": 8}, "image_mean": [0.3], "image_std": [0.4]}
    transformers.ViTImageProcessor(**processor).save_pretrained(folder)
    return folder


def test_one_command_goes_from_a_float_model_to_an_exact_snn(vit, figures, tmp_path):
    found = figures(f"{TRAIN} {vit} --image-size 12 --window 31 --weight-bits 6 --out qnn")
    assert [record["stage"] for record in found["history"]] == ["float", "quantized"]
    assert found["accuracy"] > 0.4
    assert [path.name for path in tmp_path.iterdir()] == ["qnn"]
    qnn = load("qnn")
    assert (qnn.preprocessing.shape, qnn.class_names) == ((1, 12, 12), list("0123456789"))
    assert {getattr(x, "window", 31) for x in qnn.modules()} == {31}
    assert {getattr(x, "weight_bits", 6) for x in qnn.modules()} == {6}
    assert figures("convert qnn --out snn --data digits --limit 16")["mismatches"] == 0
    accuracy = figures("evaluate snn --data digits --limit 160")["accuracy"]
    assert accuracy == pytest.approx(found["accuracy"], abs=0.05)


def test_a_run_that_is_stopped_in_every_stage_ends_as_an_unbroken_one(vit, figures, monkeypatch):
    command = f"{TRAIN} {vit} --limit 32 --float-epochs 2 --float-samples 20 --epochs 2"
    command += " --spike-penalty 0.1"
    figures(f"{command} --out unbroken")
    done = []

    def stopping(function):
        def stop_every_other_call(*args):
            done.append(function.__name__)
            if len(done) % 2 == 0:
                raise KeyboardInterrupt
            return function(*args)

        return stop_every_other_call

    monkeypatch.setattr(loop, "_train_epoch", stopping(loop._train_epoch))
    monkeypatch.setattr(stages, "_convert", stopping(stages._convert))
    broken = f"{command} --out broken".split()
    assert [main([*broken, "--resume"]) for _ in range(3)] == [130] * 3
    assert main(broken) == main([*broken, "--resume", "--window", "15"]) == 1
    assert [main([*broken, "--resume"]) for _ in range(3)] == [130, 0, 0]
    # Nothing that had finished was done again.
    assert done[::2] == ["_train_epoch"] * 2 + ["_convert"] + ["_train_epoch"] * 2
    weights = (load(name).state_dict() for name in ("broken", "unbroken"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("data", ["digits --limit 48", "folder --root pictures"])
def test_the_two_trainings_take_different_samples(data, vit, figures, monkeypatch, tmp_path):
    write_digits(tmp_path / "pictures", range(3), 60)
    seen = []

    def note(model, split, *args, **options):
        seen.append({split[index][0].numpy().tobytes() for index in range(len(split))})
        return []

    monkeypatch.setattr(stages, "train", note)
    figures(f"train --data {data} --from {vit} --float-samples 24 --quantized-samples 8 --out qnn")
    assert [len(samples) for samples in (*seen, set.union(*seen))] == [24, 8, 32]


@pytest.mark.slow
def test_two_processes_train_one_converted_model(vit, tmp_path):
    output = launch(tmp_path, 1, f"{TRAIN} {vit} --limit 32 --out qnn --json")
    first, second = (torch.load(tmp_path / f"notes-{rank}.pt") for rank in (0, 1))
    for weights in (second["weights"], load(tmp_path / "qnn").state_dict()):
        torch.testing.assert_close(weights, first["weights"], rtol=0, atol=0)
    assert json.loads(output)["samples"] == 32


def test_a_timm_model_loses_its_head_and_takes_another_size(tmp_path):
    arguments = {"depth": 1, "embed_dim": 24, "num_classes": 7}
    model = timm.create_model("vit_tiny_patch16_224", **arguments)
    timm.models._hub.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    classifier, x = Classifier(load_pretrained(str(tmp_path)), 32), torch.randn(2, 3, 32, 32)
    model.eval().set_input_size((32, 32))
    expected = model.forward_head(model.forward_features(x), pre_logits=True)
    torch.testing.assert_close(classifier.backbone(x), expected)


def test_a_new_head_is_scikit_learns_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    labels = torch.arange(90) % 3
    features = 5 + 3 * (torch.randn(90, 8) + nn.functional.one_hot(labels, 8))
    fit_head(head := nn.Linear(8, 3), features, labels)
    peer = LogisticRegression(C=0.1 / features.var(0).mean().item(), tol=1e-8, max_iter=1000)
    expected = peer.fit(features.double(), labels).predict_proba(features.double())
    assert head(features).softmax(1).detach().numpy() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("outputs", [None, 3, 10])
def test_a_qnn_of_quantize_is_fine_tuned_with_any_head_or_none(outputs, figures):
    head = [nn.Linear(64, outputs)] if outputs else []
    model = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.ReLU(), nn.Flatten(), *head)
    x = torch.stack([load_split("digits", train=True)[0][0], *torch.rand(31, 1, 8, 8)])
    save(quantize(model, [x], window=63), "start")
    accuracy = figures(f"{TRAIN} start --out qnn")["accuracy"]
    if outputs == 10:
        # A head that fits is kept, though this one is random.
        assert 0 < (load("qnn")["3"].weight - load("start")["3"].weight).abs().max() < 0.01
    else:
        assert accuracy > 0.5
    integer_net = freeze(load("qnn"))
    assert integer_net(x).shape == (32, 10)
    assert verify(integer_net, to_snn(integer_net), [x])


def test_convert_distills_down_to_its_window(vit, figures, tmp_path):
    write_digits(tmp_path / "photos", range(10), 48)
    command = f"convert {vit} --calibrate photos --window 7 --out snn --save-qnn qnn"
    found = figures(f"{command} --distill 1 --via 15 --spike-penalty 0.1")
    assert found["mismatches"] == 0
    assert {getattr(x, "window", 7) for x in load("qnn").steps[1:]} == {7}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data digits --recipe pretrained", "needs a model to start from"),
        ("train --data digits --float-epochs 1", "--float-epochs is for a float model"),
        ("train --data digits --from VIT --model tiny", "--model is fixed by"),
        ("train --data digits --from VIT --window 999", "window"),
        ("train --data digits --from VIT --image-size 2", "choose another image_size"),
        ("convert VIT --via 127", "--via is about distillation"),
        ("convert VIT --distill 1 --via 15", "--via must fall to the window, 63"),
    ],
)
def test_options_that_do_not_fit_are_refused(command, message, vit, capsys):
    assert main([*command.replace("VIT", str(vit)).split(), "--out", "out"]) == 1
    assert message in capsys.readouterr().err
