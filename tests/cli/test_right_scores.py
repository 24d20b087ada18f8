"""A score holds no training sample, and is of data on the model's own scale."""

import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression

from lapis_snn import load, save
from lapis_snn.cli import main
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.datasets import EventPreprocessing, Preprocessing, folder, load_split
from lapis_snn.datasets.folder_layout import is_held_out
from lapis_snn.datasets.model_data import TrainingSamples
from lapis_snn.storage import container
from lapis_snn.training import RECIPES, train
from lapis_snn.training.checkpoints import Run
from tests.datasets.writers import created, dat, random_events
from tests.support import ROOT

HELD_OUT = [n for n in range(20) if is_held_out(str(n))]
TRAINED = [n for n in range(20) if n not in HELD_OUT]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(command, status=0):
        assert main([*command.split(), "--json"]) == status
        out, err = capsys.readouterr()
        return json.loads(out or "{}") | {"said": err}

    return run


def write_noise(root, seed=0):
    draw = np.random.default_rng(seed)
    for name in "ab":
        for n in range(20):
            pixels = draw.integers(0, 256, (8, 8), np.uint8)
            Image.fromarray(pixels).save(created(root / name / f"{n}.png"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    write_noise(root / "noise")
    assert main(f"train --data folder --root {root}/noise --epochs 1 --out {root}/qnn".split()) == 0
    assert main(f"convert {root}/qnn --out {root}/snn".split()) == 0
    return root


@pytest.fixture
def noise(trained, tmp_path):
    return shutil.copytree(trained, tmp_path, dirs_exist_ok=True) / "noise"


def test_training_on_a_sound_folder_gives_no_warning(noise, run):
    assert "warning" not in run("train --data folder --root noise --epochs 1 --out new")["said"]


def test_one_message_names_the_bad_recordings_of_both_parts(run, tmp_path):
    for n, part in enumerate(["train", "train", "train", "test"]):
        content = dat(random_events(30, n, size=(8, 8)))
        created(tmp_path / f"r/{part}/a/{n}.dat").write_bytes(content[: -3 if n else None])
    said = run("train --data recordings --root r --sensor 8x8 --out qnn", 1)["said"]
    assert "3 files cannot be used" in said


def test_a_folder_too_small_to_hold_a_file_out_is_trained_on_with_no_score(noise, run):
    for path in noise.glob("*/*"):
        if int(path.stem) not in TRAINED[:2]:
            path.unlink()
    found = run("train --data folder --root noise --epochs 1 --limit 9 --out new")
    assert (found["accuracy"], found["samples"], load("new").class_names) == (None, 0, ["a", "b"])
    assert "none of the 4" in run("evaluate new --data folder --root noise", 1)["said"]


def test_deleting_a_file_moves_no_training_sample_into_the_score(noise, run):
    before = run("evaluate snn --data folder --root noise")
    for name in "ab":
        (noise / name / f"{TRAINED[0]}.png").unlink()
    after = run("evaluate snn --data folder --root noise")
    assert (after["accuracy"], after["samples"]) == (before["accuracy"], 2 * len(HELD_OUT))
    assert "warning" not in after["said"]


@pytest.mark.parametrize("in_memory", [2**20, 0])
@pytest.mark.parametrize("form", ["qnn", "snn"])
def test_training_samples_are_left_out_under_any_name_and_format(
    noise, run, form, in_memory, monkeypatch
):
    monkeypatch.setattr(folder, "IN_MEMORY_BYTES", in_memory)
    expected = run(f"evaluate {form} --data folder --root noise")["accuracy"]
    for path in list(noise.glob("*/*")):
        Image.open(path).save(path.with_name(f"new {path.stem}.bmp"))
        path.unlink()
    found = run(f"evaluate {form} --data folder --root noise --layout test")
    assert (found["accuracy"], found["samples"]) == (expected, 2 * len(HELD_OUT))
    assert f"{2 * len(TRAINED)} of the 40 samples to be scored are training" in found["said"]


def test_training_samples_alone_get_no_score(noise, run):
    shutil.copy(noise / f"a/{TRAINED[0]}.png", created(noise.parent / "test/a/x.png"))
    assert "trained on all 1 samples" in run("evaluate snn --data folder --root test", 1)["said"]


def test_a_fine_tuned_model_knows_the_samples_of_both_trainings(noise, run, tmp_path):
    write_noise(tmp_path / "second/train", seed=1)
    shutil.copytree(noise, tmp_path / "second/test")
    shutil.copy("second/train/b/0.png", "second/test/a/copy.png")
    found = run("train --from qnn --data folder --root second --epochs 1 --out new")
    assert found["samples"] == 2 * len(HELD_OUT)
    assert run("evaluate new --data folder --root second")["samples"] == 2 * len(HELD_OUT)


def test_a_recording_in_both_parts_is_left_out_whatever_its_format(run, tmp_path):
    for n in range(6):
        path = created(tmp_path / f"r/{'train' if n < 4 else 'test'}/{n % 2}/{n}.dat")
        path.write_bytes(dat(random_events(300, n, size=(8, 8))))
    np.save("r/test/0/copy.npy", random_events(300, 0, size=(8, 8)))
    found = run("train --data recordings --root r --epochs 1 --out qnn")
    assert found["samples"] == 2
    assert "copy.npy" in found["said"]


def test_a_model_of_an_earlier_release_is_scored_on_the_fifth_that_it_held_out(noise, run):
    assert load(ROOT / "tests/core/formats/2/spiking.safetensors").trained_on.by_position
    model = load("qnn")
    model.trained_on = TrainingSamples(by_position=True)
    save(to_snn(freeze(model)), "old")
    for path in noise.glob("*/*"):
        if int(path.stem) % 5 == 4:
            shutil.copy(path, created(noise.parent / "test" / path.relative_to(noise)))
    found = run("evaluate old --data folder --root noise")
    assert "train it again" in found["said"]
    assert (found["accuracy"], found["samples"]) == (
        run("evaluate old --data folder --root test")["accuracy"],
        8,
    )


def test_a_run_of_an_earlier_release_resumes_on_the_fifth_that_it_held_out(noise, run, monkeypatch):
    """The release itself wrote these files, after the first of three epochs on this noise."""
    for path in ROOT.glob("tests/core/formats/2/folder_run.*"):
        shutil.copy(path, path.name)
    unbroken = json.loads(Path("folder_run.json").read_text())
    command = "train --from folder_run.start --data folder --root noise --epochs 3 --resume"
    write = Run.write

    def write_and_stop(run, path):
        write(run, path)
        raise SystemExit

    # The second stop leaves a checkpoint of today's format, which must still know its split.
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "write", write_and_stop)
        run(f"{command} --out folder_run")
    found = run(f"{command} --out folder_run")
    assert "resuming after epoch 2" in found["said"]
    assert [x["loss"] for x in found["history"]] == pytest.approx(unbroken["losses"], abs=1e-3)
    assert (found["accuracy"], found["samples"]) == (unbroken["accuracy"], 8)
    assert run("evaluate folder_run --data folder --root noise")["samples"] == 8


def test_a_program_is_told_which_layout_resumes_a_run_of_an_earlier_release(noise):
    old = ROOT / "tests/core/formats/2"
    checkpoint = shutil.copy(old / "folder_run.checkpoint", ".")
    origin = container.read(Path(checkpoint))[0]["settings"]["origin"]
    model, recipe = load(old / "folder_run.start"), replace(RECIPES["folder"], epochs=3)
    resume = partial(train, model, recipe=recipe, checkpoint=checkpoint, resume=True, origin=origin)
    with pytest.raises(ValueError, match='layout="every-fifth"'):
        resume(load_split("folder", noise, train=True))
    assert len(resume(load_split("folder", noise, train=True, layout="every-fifth"))) == 3


def test_a_new_model_remembers_that_every_fifth_file_was_held_out(noise, run):
    run("train --data folder --root noise --layout every-fifth --epochs 1 --limit 30 --out new")
    assert run("evaluate new --data folder --root noise")["samples"] == 8


def test_a_model_with_no_record_says_so(noise, run):
    model = load("qnn")
    model.trained_on = None
    save(model, "bare")
    assert "no record of its training" in run("evaluate bare --data folder --root noise")["said"]


def classifier_for(mean, std):
    """A float model of digits on that scale, its training images, and its test accuracy."""
    (x, y), (test, labels) = (
        (torch.stack([image for image, _ in part]), part.labels)
        for part in (load_split("digits", train=train) for train in (True, False))
    )
    fit = LogisticRegression(max_iter=200).fit(x.flatten(1), y)
    layer = torch.nn.Linear(64, 10)
    weight = torch.tensor(fit.coef_).float()
    layer.load_state_dict(
        {"weight": weight * std, "bias": torch.tensor(fit.intercept_) + weight.sum(1) * mean}
    )
    return (
        torch.nn.Sequential(torch.nn.Flatten(), layer),
        (x - mean) / std,
        fit.score(test.flatten(1), labels),
    )


@pytest.mark.parametrize("window", [15, 255])
@pytest.mark.parametrize(
    ("mean", "std"), [(0, 1 / 255), (0, 1 / 16), (0.1307, 0.3081), (0.5, 0.5), (0.5, 1), (0, 255)]
)
def test_a_model_on_another_scale_is_refused_until_it_has_its_preprocessing(mean, std, window, run):
    model, x, accuracy = classifier_for(mean, std)
    preprocessing = Preprocessing((1, 8, 8), (mean,), (std,))
    qnn = quantize(model, [x], window, input_window=window)
    Image.fromarray(np.arange(64, dtype=np.uint8).reshape(8, 8) * 4).save("a.png")
    save(qnn, "qnn")
    save(to_snn(freeze(qnn)), "snn")
    for command in (
        *("evaluate qnn --data digits", "evaluate snn --data digits", "predict snn a.png"),
        *("convert qnn --data digits --out new", "train --from qnn --data digits --out new"),
    ):
        assert "to quantize or save as preprocessing=" in run(command, 1)["said"]

    save(qnn, "saved", preprocessing=preprocessing)
    told = quantize(model, [x], window, input_window=window, preprocessing=preprocessing)
    save(to_snn(freeze(told)), "quantized")
    for name in ("saved", "quantized"):
        assert run(f"evaluate {name} --data digits")["accuracy"] == pytest.approx(
            accuracy, abs=0.02
        )


@pytest.mark.parametrize("window", [3, 15, 255])
def test_a_model_of_pixels_in_0_to_1_needs_no_preprocessing_and_takes_a_dark_picture(window, run):
    model, x, accuracy = classifier_for(0, 1)
    save(to_snn(freeze(quantize(model, [x], window, input_window=window))), "snn")
    assert run("evaluate snn --data digits")["accuracy"] == pytest.approx(accuracy, abs=0.03)
    Image.new("L", (8, 8), 3).save("dark.png")
    assert len(run("predict snn dark.png")["predictions"]) == 1


def test_a_set_of_pictures_that_use_a_sixteenth_of_their_bytes_is_refused(noise, run):
    for path in noise.glob("*/*"):
        Image.open(path).point(lambda value: value // 16).save(path)
    said = run("evaluate snn --data folder --root noise --layout test", 1)["said"]
    assert "gets pixels in 0..0.0588" in said


def test_counts_are_refused_by_a_model_of_normalised_frames(run, tmp_path):
    for n in range(2):
        created(tmp_path / f"test/{n}/a.dat").write_bytes(dat(random_events(900, n, size=(4, 4))))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(32, 2))
    framing = EventPreprocessing((2, 4, 4), (4, 4, 2))
    for name, largest, status in (("normalised", 1, 1), ("counts", 50, 0)):
        save(quantize(model, [torch.rand(16, 2, 4, 4) * largest], preprocessing=framing), name)
        said = run(f"evaluate {name} --data recordings --root test", status)["said"]
        assert ("gets counts of events" in said) == bool(status)


@pytest.mark.parametrize(
    ("preprocessing", "message"),
    [
        (Preprocessing((1, 4, 4), (0,), (1,)), r"\[1, 4, 4\], but the model takes"),
        (abs, "must be a Prep"),
    ],
)
def test_a_preprocessing_that_cannot_serve_is_refused(preprocessing, message):
    model, x = (
        torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2)),
        torch.rand(8, 1, 8, 8),
    )
    with pytest.raises(ValueError, match=message):
        quantize(model, [x], preprocessing=preprocessing)
    with pytest.raises(ValueError, match=message):
        save(quantize(model, [x]), "qnn", preprocessing=preprocessing)
