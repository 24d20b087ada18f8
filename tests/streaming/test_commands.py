import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from lapis_snn import load, plot
from lapis_snn.cli import main
from lapis_snn.cli.starting_models import new_model
from lapis_snn.datasets import EventPreprocessing, load_split, read_events
from lapis_snn.datasets.events.clock import Clock, PlacedEvents
from lapis_snn.streaming import Stream
from lapis_snn.training import RECIPES, evaluate, evaluate_stream, train
from lapis_snn.training.augmentation import RandomMoments
from tests.datasets.writers import aedat3, created, dat, evt2, evt3, random_events
from tests.support import run_example


def sweep(label, seed, start=0):
    """A bar that crosses the sensor in 400 ms. Only the order of its places tells the class."""
    events = random_events(1500, seed, start, span=400_000, size=(2, 12))
    events["x"] += (events["t"] - start) * 11 // 400_000
    events["x"] = 11 - events["x"] if label else events["x"]
    return events


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("streams")
    for index in range(56):
        part, name = "train" if index < 48 else "test", ("right", "left")[index % 2]
        events = sweep(index % 2, index, start=index * 10**9)
        np.save(created(root / f"data/{part}/{name}/{index}.npy"), events)
    data = f"--data recordings --root {root / 'data'}"
    assert main(f"train {data} --frame-ms 20 --epochs 12 --out {root / 'qnn'}".split()) == 0
    assert main(f"convert {root / 'qnn'} {data} --out {root / 'snn'}".split()) == 0
    return root


@pytest.fixture
def run(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(command, status=0):
        command = command.replace("DATA", "--data recordings --root data")
        assert main([*command.split(), "--json"]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return run


def test_the_snn_keeps_lengths_that_suit_the_recordings(folder):
    # 30% and 45% of 400 ms, in whole frames for each of four slices.
    expected = EventPreprocessing((8, 12, 12), (12, 12, 2), frame_ms=20, input_ms=80, memory_ms=180)
    assert load(folder / "snn").preprocessing == load(folder / "qnn").preprocessing == expected


def test_evaluate_scores_a_trained_stream_and_draws_its_accuracy_over_time(run):
    found = run("evaluate snn DATA --plot accuracy.png")
    assert (found["accuracy"], found["middle"], found["end"], found["samples"]) == (1, 1, 1, 8)
    assert found["times"] == list(range(20_000, 400_001, 20_000))
    assert Image.open("accuracy.png").width > 500
    assert run("evaluate snn DATA --joined")["end"] == 1


@pytest.mark.parametrize(
    ("name", "write"), [("a.dat", dat), ("b.raw", evt2), ("c.raw", evt3), ("d.aedat", aedat3)]
)
def test_predict_gives_a_streams_decisions_for_any_format(run, folder, name, write):
    events = sweep(1, seed=99, start=5_000_000)
    (folder / name).write_bytes(write(events))
    (found,) = run(f"predict snn {name}")["predictions"]
    stream = Stream(load("snn"))
    expected = [(x.time, x.label) for x in stream.feed(events) + stream.flush()]
    assert [(x["time"], x["label"]) for x in found["decisions"]] == expected
    assert found["class"] == found["decisions"][-1]["class"] == "left"


def test_predict_tells_and_draws_when_the_decision_changes(run, capsys):
    events = np.concatenate([sweep(0, 1), sweep(1, 2, start=400_000)])
    rows = np.stack([events["t"] / 1e6, events["x"], events["y"], events["p"]], 1)[::-1]
    np.savetxt("two.csv", rows, "%.6f,%d,%d,%d", header="t,x,y,p", comments="")
    assert main(["predict", "snn", "two.csv", "--time-unit", "s", "--plot", "timeline.png"]) == 0
    *_, before, last = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (before[-1], last[-1]) == ("right", "left") and 0.4 < float(last[1]) < 0.7
    assert Image.open("timeline.png").width > 1000


def test_the_timelines_strip_holds_every_event(folder):
    snn, events = load(folder / "snn"), sweep(0, 1, start=10**15)
    events["p"], stream = 1, Stream(snn)
    _, curves, strip = plot.timeline(snn, events, stream.feed(events) + stream.flush()).axes
    assert strip.images[0].get_array().sum() == len(events)
    assert curves.get_legend().get_texts()[0].get_text() == "right"


def test_the_example_follows_a_recording_piece_by_piece(folder):
    found = run_example("follow_stream.py", folder / "snn", folder / "data/test/left/49.npy")
    assert found["shown"] == "left"


def test_a_fine_tuned_model_stays_one_for_streams(run):
    run("train DATA --from qnn --epochs 1 --limit 4 --out tuned")
    assert load("tuned").preprocessing == load("qnn").preprocessing


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data digits --frame-ms 50 --out x", "is for event recordings"),
        ("train DATA --frame-ms -1 --out x", "frame_ms must be milliseconds"),
        ("train DATA --memory-ms 50 --out x", "give frame_ms (--frame-ms) too"),
        ("train DATA --frame-ms 50 --encoding first-spike --out x", "first-spike"),
        ("train DATA --from qnn --frame-ms 50 --out x", "--frame-ms is fixed by qnn"),
        ("evaluate cifar10-small --data digits --joined", "train --frame-ms"),
        ("predict snn frames.npz", "lost the times"),
        ("predict snn empty.npy", "holds no events"),
    ],
)
def test_what_cannot_be_a_stream_is_refused(run, command, message):
    np.savez("frames.npz", frames=np.ones((4, 2, 12, 12)))
    np.save("empty.npy", sweep(0, 0)[:0])
    assert message in run(command, status=1)


class Inputs(nn.Module):
    """Its logits are its input."""

    def forward(self, x):
        return x.flatten(1)


def test_a_sample_is_the_busiest_input_that_a_stream_makes(folder):
    split = load_split("recordings", folder / "data", train=False, frames=3, frame_ms=33.3)
    model = Inputs()
    model.preprocessing = split.preprocessing
    stream = Stream(model)
    decisions = stream.feed(read_events(folder / "data/test/left/49.npy")) + stream.flush()
    assert torch.equal(split[0][0].flatten(), max(decisions, key=lambda x: x.events).frame_logits)


def test_training_draws_moments_by_the_seed_alone(folder):
    split = load_split("recordings", folder / "data", train=False, frames=1, frame_ms=20)
    drawn = [RandomMoments(split, [seed % 40])[0][0] for seed in range(41)]
    assert torch.equal(drawn[0], drawn[40])
    assert len({int(x.sum((0, 1)).argmax()) for x in drawn}) >= 8


def test_training_favours_the_start_of_an_action():
    clock, random = Clock((2, 1, 100), 10, 1, 1), np.random.default_rng(0)
    events = PlacedEvents(np.arange(100) * 10, np.arange(100))
    shown = [int(clock.random_input(events, random).argmax()) for _ in range(2000)]
    # The square of a uniform number has the median 1/4.
    assert np.median(shown) == pytest.approx(25, abs=3)


def test_a_score_counts_the_decisions_at_the_middle_and_the_end(tmp_path):
    # One event every 10 ms, whose polarity is the decision on its frame.
    for name, polarities in ("0/a", "1110000"), ("0/b", "0001"), ("1/c", "110"), ("1/d", "01"):
        rows = (f"{10_000 * at} 0 0 {p}\n" for at, p in enumerate(polarities))
        created(tmp_path / f"{name}.txt").write_text("t x y p\n" + "".join(rows))
    model = Inputs()
    model.preprocessing = EventPreprocessing((2, 1, 1), (1, 1, 2), frame_ms=10)
    options = {"layout": "test", "preprocessing": model.preprocessing}
    split = load_split("recordings", tmp_path, train=False, **options)
    score = evaluate_stream(model, split)
    assert (score.accuracy, score.middle, score.end) == (3 / 4, 2 / 4, 2 / 4)
    assert score.over_time == [2 / 4, 3 / 4, 2 / 4, 2 / 4, 2 / 4, 2 / 4, 2 / 4]
    assert evaluate(model, split) == (3 / 4, 4)
    other = replace(model.preprocessing, frame_ms=20)
    with pytest.raises(ValueError, match="frame_ms = 10"):
        evaluate(
            model,
            load_split("recordings", tmp_path, train=False, **options | {"preprocessing": other}),
        )


@pytest.mark.slow
def test_real_digits_that_are_joined_into_one_stream_are_right_at_their_ends(data_root):
    recipe = replace(RECIPES["stream"], epochs=10, patch=8)
    qnn, training = new_model("nmnist", data_root, recipe)
    train(qnn, training, recipe)
    test = load_split("nmnist", data_root, train=False, preprocessing=qnn.preprocessing)
    assert evaluate_stream(qnn, test, joined=True).end >= 0.85
