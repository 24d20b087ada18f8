import numpy as np
import pytest
import torch

from lapis_snn import load, save
from lapis_snn.cli import main
from lapis_snn.datasets import EventPreprocessing, load_split
from lapis_snn.training import evaluate
from tests.datasets.writers import created, dat, davis_aedat2, evt2, random_events

EVENTS = random_events(2000, size=(346, 260))
EVENTS[-1] = 345, 259, 10**6, 1


def test_each_subfolder_is_a_class_whatever_the_camera(tmp_path):
    for name, write in (("a.dat", dat), ("b.raw", evt2), ("c.aedat", davis_aedat2)):
        created(tmp_path / "train/wave" / name).write_bytes(write(EVENTS))
    created(tmp_path / "train/clap/a.dat").write_bytes(dat(random_events(9, size=(5, 5))))
    created(tmp_path / "test/clap/a.dat").write_bytes(dat(random_events(9, size=(5, 5))))
    created(tmp_path / "train/wave/notes.txt").write_text("by the window")
    with pytest.warns(UserWarning, match="notes.txt"):
        training, test = (load_split("recordings", tmp_path, train=x, frames=1) for x in (1, 0))
    assert (training.classes, training.labels.tolist()) == (["clap", "wave"], [0, 1, 1, 1])
    assert training.shape == test.shape == (2, 96, 128)
    expected = np.zeros((2, 96, 128), np.float32)
    np.add.at(expected, (EVENTS["p"], EVENTS["y"] * 96 // 260, EVENTS["x"] * 128 // 346), 1)
    assert all(np.array_equal(training[index][0], expected) for index in (1, 2, 3))


def test_text_in_seconds_is_trained_on_once_its_unit_is_given(tmp_path, capsys):
    for index in range(4):
        path = created(tmp_path / f"data/{index % 2}/{index}.txt")
        path.write_text(f"0.25 {index} 7 1\n0.5 7 {index} 0\n")
    data, out = ["--data", "recordings", "--root", str(tmp_path / "data")], str(tmp_path / "qnn")
    train = ["train", *data, "--epochs", "1", "--out", out]
    assert main(train) == 1
    assert "--time-unit" in capsys.readouterr().err
    assert main([*train, "--time-unit", "s"]) == 0
    assert main(["evaluate", out, *data, "--time-unit", "s"]) == 0


def test_spikingjellys_frames_of_any_set_keep_their_numbers_as_labels(tmp_path):
    frames = np.random.default_rng(0).integers(0, 3, (8, 2, 6, 5)).astype(float)
    for label in range(11):
        folder = tmp_path / f"frames_number_8_split_by_time/train/{label}"
        np.savez(created(folder / "a.npz"), frames=frames + label)
    for other in ("download", "frames_number_6_split_by_number"):
        (tmp_path / other).mkdir()
    split = load_split("recordings", tmp_path, train=True, frames=4)
    sample, label = split[10]
    assert label == 10
    assert torch.equal(sample, torch.tensor(frames[::2] + frames[1::2] + 20).float().view(8, 6, 5))


def write_bars(root):
    """Class 0 is a bar on the left of a 16 x 16 sensor, and class 1 one on the right."""
    draw = np.random.default_rng(0)
    for part, count in (("train", 40), ("test", 10)):
        for index in range(count):
            x, y = draw.integers(0, 8, 200) + 8 * (index % 2), draw.integers(0, 16, 200)
            if (part, index) == ("train", 0):
                x[-1] = y[-1] = 63
            rows = [f"{t / 1000} {x[t]} {y[t]} {t % 2}" for t in range(200)]
            created(root / part / str(index % 2) / f"{index}.txt").write_text("\n".join(rows))


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    root = tmp_path_factory.mktemp("bars")
    write_bars(root / "r")
    train = f"train --data recordings --root {root}/r --time-unit s --image-size 16 --frames 1"
    assert main(f"{train} --epochs 12 --shift 0 --out {root}/qnn".split()) == 0
    assert main(f"convert {root}/qnn --out {root}/snn".split()) == 0
    return root


@pytest.mark.parametrize("form", ["qnn", "snn"])
def test_every_form_of_a_model_keeps_its_sensor_framing_and_time_unit(bars, form, capsys):
    assert load(bars / form).preprocessing == EventPreprocessing(
        (2, 16, 16), (64, 64, 2), time_unit="s"
    )
    for root in ("r", "r/test"):
        assert main(f"evaluate {bars / form} --data recordings --root {bars / root}".split()) == 0
        assert capsys.readouterr().out.endswith("100.00% on 10 test samples\n")
    assert main(["predict", str(bars / form), str(bars / "r/test/1/1.txt")]) == 0
    assert "1.txt: 1 (" in capsys.readouterr().out


def test_a_model_that_names_no_sensor_asks_for_it_where_the_data_does_not_fit(bars, capsys):
    model = load(bars / "qnn")
    model.preprocessing = None
    save(model, bars / "bare")
    command = f"evaluate {bars}/bare --data recordings --time-unit s --root {bars}/r"
    assert main(command.split()) == 1
    assert "--sensor 64x64" in capsys.readouterr().err
    assert main(f"{command}/test --sensor 64x64".split()) == 0
    assert capsys.readouterr().out.startswith("100.00%")


def test_a_larger_camera_can_be_named_for_a_model_that_keeps_its_own(bars, tmp_path, capsys):
    for path in bars.glob("r/test/*/*"):
        np.savetxt(created(tmp_path / path.relative_to(bars)), np.loadtxt(path) * [1, 8, 8, 1])
    command = f"evaluate {bars}/qnn --data recordings --root {tmp_path}/r/test"
    assert main(command.split()) == 1
    assert "10 files cannot be used" in capsys.readouterr().err
    assert main(f"{command} --sensor 512x512".split()) == 0
    assert capsys.readouterr().out.startswith("100.00%")


def test_python_refuses_to_score_recordings_of_a_sensor_that_was_guessed_anew(bars):
    model, test = load(bars / "qnn"), bars / "r/test"
    with pytest.raises(ValueError, match=r"\(64, 64, 2\), but these have \(16, 16, 2\)"):
        evaluate(model, load_split("recordings", test, train=False, frames=1, time_unit="s"))
    split = load_split("recordings", test, train=False, preprocessing=model.preprocessing)
    assert evaluate(model, split) == (1, 10)


def test_a_stray_event_is_left_out_but_another_camera_is_refused(tmp_path):
    events, preprocessing = (
        random_events(500, size=(8, 8)),
        EventPreprocessing((2, 8, 8), (8, 8, 2)),
    )
    events["x"][7] = 63
    created(tmp_path / "a.dat").write_bytes(dat(events))
    with pytest.warns(UserWarning, match="1 of 500 events lie outside the sensor of 8 x 8"):
        assert preprocessing(tmp_path / "a.dat").sum() == 499
    created(tmp_path / "b.dat").write_bytes(dat(EVENTS))
    with pytest.raises(ValueError, match=r"b\.dat.*x = 345, outside.*--sensor"):
        preprocessing(tmp_path / "b.dat")


def test_a_model_of_frames_split_by_time_gets_recordings_split_alike(tmp_path):
    for label in "ab":
        folder = tmp_path / f"frames/frames_number_2_split_by_time/train/{label}"
        np.savez(created(folder / "0.npz"), frames=np.full((2, 2, 1, 2), ord(label)))
        created(tmp_path / f"test/{label}/0.csv").write_text(
            "t,x,y,p\n0,0,0,1\n1,0,0,1\n2,0,0,1\n9,1,0,1"
        )
    frames = load_split("recordings", tmp_path / "frames", train=None, frames=2)
    split = load_split(
        "recordings", tmp_path / "test", train=False, preprocessing=frames.preprocessing
    )
    assert split[0][0][1::2].tolist() == [[[3, 0]], [[0, 1]]]
    by_count = EventPreprocessing((4, 1, 2), (2, 1, 2))
    with pytest.raises(ValueError, match="split by time, but the model's are split by count"):
        load_split("recordings", tmp_path / "frames", train=None, preprocessing=by_count)


def test_one_message_names_every_bad_recording(tmp_path):
    write_bars(tmp_path)
    for name in ("train/0/2.txt", "train/1/3.txt", "test/0/0.txt"):
        (tmp_path / name).write_text("")
    with pytest.raises(ValueError, match=r"(?s)3 files.*2\.txt.*3\.txt.*0\.txt"):
        load_split("recordings", tmp_path, train=True, time_unit="s")
