import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.studies import dvs_recipes
from lapis_snn import load
from lapis_snn.cli import main
from lapis_snn.converters import freeze, to_snn
from lapis_snn.datasets import load_split, read_events
from lapis_snn.training import RECIPES, evaluate, train
from lapis_snn.training.evaluation import take
from tests.datasets.writers import (
    LAYOUTS,
    random_events,
    write_gesture,
    write_learnable_cifar,
    write_learnable_gesture,
)
from tests.support import need

WRITERS = {"dvs-gesture": write_learnable_gesture, "cifar10-dvs": write_learnable_cifar}
SMALL = "--model tiny --image-size 8 --frames 1 --learning-rate 0.01"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line):
        status, printed = main([*line.split(), "--json"]), capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return run


def train_convert_and_evaluate(command, data, options):
    command(f"train {data} {options} --out qnn")
    converted = command(f"convert qnn --out snn {data} --workers 1")
    score = command(f"evaluate snn {data} --workers 1")
    assert (converted["mismatches"], converted["samples"]) == (0, score["samples"])
    return score


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITERS)
def test_a_small_set_in_each_layout_is_learned_and_converted(command, tmp_path, name, layout):
    need("aedat")
    WRITERS[name](tmp_path / "data", layout)
    score = train_convert_and_evaluate(
        command, f"--data {name} --root data", f"{SMALL} --epochs 12"
    )
    assert score["samples"] == 10
    assert score["accuracy"] >= 0.6


def test_the_default_recipe_trains_on_whole_frames_with_workers(command, tmp_path):
    write_learnable_gesture(tmp_path / "data", "published")
    run = command("train --data dvs-gesture --root data --limit 2 --epochs 1 --workers 2 --out qnn")
    assert (run["samples"], len(run["history"])) == (2, 1)
    assert load("qnn").input.shape == (32, 128, 128)


@pytest.mark.slow
def test_real_nmnist_is_learned_as_an_snn(command, data_root, tmp_path):
    (tmp_path / "data").symlink_to(data_root)
    options = "--image-size 16 --frames 2 --epochs 3"
    score = train_convert_and_evaluate(command, "--data nmnist --root data", options)
    assert score["samples"] == 100
    assert score["accuracy"] >= 0.85


@pytest.mark.parametrize("encoding", ["frames", "first-spike"])
@pytest.mark.slow
def test_real_ncars_is_learned_and_the_saved_snn_gets_its_own_encoding(
    command, data_root, tmp_path, encoding
):
    (tmp_path / "data").symlink_to(data_root)
    data, options = "--data ncars --root data", "--image-size 32 --epochs 6 --batch-size 32"
    score = train_convert_and_evaluate(command, data, f"{options} --encoding {encoding}")
    split = load_split("ncars", data_root, train=False, image_size=32, frames=1, encoding=encoding)
    assert score["accuracy"] == evaluate(load("snn"), split).accuracy > 0.7


def test_a_pixels_first_event_is_the_snns_input_spike(command, data_root, tmp_path):
    (tmp_path / "data").symlink_to(data_root)
    options = "--encoding first-spike --window 20 --patch 16 --limit 8 --epochs 1"
    command(f"train --data nmnist --root data {options} --out qnn")
    split = load_split("nmnist", data_root, train=False, encoding="first-spike", window=20)
    spikes = next(iter(to_snn(freeze(load("qnn"))).record(split[0][0][None]).values()))
    events = read_events(min(data_root.glob("NMNIST/Test/0/*.bin")))
    first, span, steps = events["t"].min(), np.ptp(events["t"]), {}
    for x, y, t, p in events.tolist():
        steps.setdefault((int(p), y, x), min((t - first) * 20 // span, 19))
    assert {tuple(pixel): step for step, *pixel in spikes[:, 0].nonzero().tolist()} == steps


def test_mirrored_right_hand_waves_teach_the_left_hand_wave(tmp_path):
    right, left = random_events(500, size=(40, 128)), random_events(500, size=(40, 128))
    left["x"] = 127 - left["x"]
    trials = {f"user0{user}_led": (right, [(2, 0, 10**6)]) for user in range(1, 10)}
    trials |= {"user24_led": (right, [(2, 0, 10**6)]), "user25_led": (left, [(3, 0, 10**6)])}
    write_gesture(tmp_path, "spikingjelly", trials)
    training, test = (
        load_split("dvs-gesture", tmp_path, train=part, image_size=4, frames=1)
        for part in (True, False)
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 11))
    train(model, take(training, 8), replace(RECIPES["dvs-gesture"], epochs=40, learning_rate=0.02))
    assert model(torch.stack([x for x, _ in test])).argmax(1).tolist() == [1, 2]


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_cut_recording_ends_the_command_with_one_line(command, tmp_path, capsys, workers):
    write_learnable_gesture(tmp_path / "data", "published")
    data = "--data dvs-gesture --root data"
    command(f"train {data} {SMALL} --epochs 1 --out qnn")
    cut = tmp_path / "data/DvsGesture/user25_led.aedat"
    cut.write_bytes(cut.read_bytes()[:-5])
    assert main(["evaluate", "qnn", *data.split(), "--workers", workers]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "error: cannot read data/DvsGesture/user25_led.aedat: it is cut short" in line


def test_one_command_prints_a_recipes_row_and_can_be_repeated(tmp_path, capsys):
    write_learnable_gesture(tmp_path, "tonic")
    changes = "--model tiny --image-size 8 --frames 1 --epochs 1"
    command = ["dvs-gesture", "--root", str(tmp_path), "--keep-in", str(tmp_path), *changes.split()]
    for _ in range(2):
        dvs_recipes.main(command)
        cells = capsys.readouterr().out.splitlines()[-1].strip("| ").split(" | ")
        assert cells[:3] + cells[5:] == ["dvs-gesture", f"`{changes}`", "10", "0"]
