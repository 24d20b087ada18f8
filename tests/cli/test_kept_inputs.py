"""Every command makes a model's input as its training did."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from lapis_snn import load, save
from lapis_snn.cli import main
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.datasets import EventPreprocessing, Preprocessing, images, load_split
from tests.datasets.writers import created
from tests.support import need


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, status=0):
        assert main([*command.split(), "--json"]) == status
        out, err = capsys.readouterr()
        return json.loads(out or "{}") | {"said": err}

    return run


def linear(inputs, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(inputs, classes))


def test_a_signed_input_takes_pictures_that_are_mostly_black(run):
    preprocessing = Preprocessing((1, 8, 8), (0.1307,), (0.3081,))
    x = preprocessing.normalize((torch.rand(64, 1, 8, 8) < 0.2) * 0.99)
    qnn = quantize(linear(64, 10), [x], input_window=63, preprocessing=preprocessing)
    for form in (qnn, to_snn(freeze(qnn))):
        save(form, "model")
        assert run("evaluate model --data digits")["samples"] == 355


def write_deep(path, brightest, seed=0):
    values = np.random.default_rng(seed).integers(0, brightest, (8, 8), np.uint16, endpoint=True)
    Image.fromarray(values).save(created(path))
    return values


@pytest.mark.parametrize("white", [4095, 65_535])
def test_a_model_keeps_the_white_level_of_deep_images(run, tmp_path, white):
    for n in range(6):
        write_deep(tmp_path / f"x/{'train' if n < 4 else 'test'}/{n % 2}/{n}.png", white, n)
    run("train --data folder --root x --epochs 1 --out qnn")
    run("convert qnn --out snn")
    kept, values = load("snn").preprocessing, write_deep(tmp_path / "dark/0/a.tif", white // 17)
    [(in_folder, _)] = load_split("folder", "dark", train=False, layout="test", preprocessing=kept)
    for found in (in_folder, kept("dark/0/a.tif")):
        assert found[0].numpy() == pytest.approx(values / white, abs=0.51 / 255)
    write_deep(tmp_path / "bright.png", 65_535)
    said = run("predict snn bright.png", int(white == 4095))["said"]
    assert ("outside 0..4095" in said) == (white == 4095)


def test_one_bright_image_among_many_sets_the_white_level(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "HEADERS_READ", 2)
    for n in range(9):
        write_deep(tmp_path / f"train/a/{n}.png", 65_535 if n == 3 else 4095, n)
    plain = Preprocessing((1, 8, 8), (0,), (1,))
    for kept in (None, plain):
        split = load_split("folder", tmp_path, train=None, preprocessing=kept)
        assert split.preprocessing.white == 65_535
        assert split[0][0].max() < 0.07


def test_predict_takes_a_time_unit_a_camera_and_a_sensor(run):
    h5py = need("h5py")
    with h5py.File("a.h5", "w") as file:
        for name, x in (("left", 0), ("right", 7)):
            file[f"{name}/events"] = np.array([[x, 5, 0.5 + n, 1] for n in range(3)])
    model = linear(8, 2)
    # Each class counts the events in its half of the picture.
    model[1].load_state_dict({"weight": torch.eye(2).repeat(1, 4), "bias": torch.zeros(2)})
    qnn = quantize(model, [torch.randint(4, (16, 2, 2, 2)).float()])
    save(qnn, "bare")
    assert "how a recording becomes" in run("predict bare a.h5", 1)["said"]
    save(qnn, "qnn", preprocessing=EventPreprocessing((2, 2, 2), (4, 4, 2)))
    for label, camera in enumerate(["left", "right"]):
        found = run(f"predict qnn a.h5 --camera {camera} --time-unit s --sensor 8x8")
        assert found["predictions"][0]["label"] == label
