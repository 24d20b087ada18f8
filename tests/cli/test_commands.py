import io
import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image

from lapis_snn import load, plot, save
from lapis_snn.cli import main, predict
from lapis_snn.cli import train as train_command
from lapis_snn.converters import freeze, to_snn
from lapis_snn.datasets import load_split


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def figures(capsys):
    def run(command):
        assert main([*command.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture(scope="module")
def qnn(tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "qnn.safetensors"
    assert main(f"train --data digits --epochs 4 --out {path}".split()) == 0
    return path


def write_digits(folder, wanted, count):
    """Pictures of held-out digits in one subfolder a class, and their paths and labels."""
    written = {}
    for x, label in load_split("digits", train=False):
        if label in wanted and len(written) < count:
            path = folder / str(label) / f"{len(written)}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((x[0] * 255).round().numpy().astype(np.uint8)).save(path)
            written[path] = label
    return written


def test_the_demo_converts_without_a_mismatch_and_draws_a_picture(figures, tmp_path):
    found = figures("demo --epochs 6 --plot raster.png --out snn")
    assert found.keys() == {
        "qnn_accuracy",
        "integer_accuracy",
        "snn_accuracy",
        "mismatches",
        "samples",
    }
    assert (found["mismatches"], found["samples"]) == (0, 355)
    assert 0.95 <= found["snn_accuracy"] == found["integer_accuracy"] <= 1
    assert figures("evaluate snn --data digits")["accuracy"] == found["snn_accuracy"]
    assert len(Image.open(tmp_path / "raster.png").getcolors(2**20)) > 100


def test_cifar_trains_converts_and_evaluates(figures, data_root, tmp_path):
    data = f"--data cifar10 --root {data_root}"
    figures(f"train {data} --limit 1500 --epochs 1 --batch-size 32 --out qnn")
    assert figures(f"convert qnn --out snn {data} --limit 20")["mismatches"] == 0
    found = figures(f"evaluate snn {data} --limit 200")
    assert found["samples"] == 200
    assert found["accuracy"] > 0.2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["qnn", "snn"]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(figures, tmp_path):
    command = "train --data digits --limit 200 --epochs 8 --seed 3 --out"
    # The number of threads decides the order of float sums.
    script = f"import torch; torch.set_num_threads({torch.get_num_threads()}); "
    script += "from lapis_snn.cli import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", script, *command.split(), "broken"],
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stderr if line.startswith("epoch 1/8"))
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (tmp_path / "broken.checkpoint").exists()
    figures(f"{command} broken --resume")
    figures(f"{command} whole")
    torch.testing.assert_close(
        load("broken").state_dict(), load("whole").state_dict(), rtol=0, atol=0
    )


def test_predict_names_the_class_of_each_file(figures, qnn, tmp_path):
    written = write_digits(tmp_path, range(10), 20)
    found = figures(f"predict {qnn} {' '.join(map(str, written))}")["predictions"]
    assert [x["image"] for x in found] == list(map(str, written))
    assert (
        sum(x["class"] == str(label) for x, label in zip(found, written.values(), strict=True))
        >= 18
    )


def test_a_folder_with_some_of_the_classes_is_scored_by_their_names(figures, qnn, tmp_path):
    write_digits(tmp_path / "pictures", (3, 7), 60)
    assert figures(f"evaluate {qnn} --data folder --root pictures")["accuracy"] > 0.8


def test_fine_tuning_keeps_the_body_and_replaces_the_head(figures, qnn, tmp_path):
    write_digits(tmp_path / "pictures", (3, 7), 30)
    figures(
        f"train --from {qnn} --data folder --root pictures --epochs 1 --learning-rate 0 --out new"
    )
    before, after = load(qnn), load("new")
    assert (after.class_names, after.head.out_features) == (["3", "7"], 2)
    assert torch.equal(after.stem.embed.conv.weight, before.stem.embed.conv.weight)


def test_fine_tuning_keeps_a_head_that_fits_and_has_no_names(figures, qnn):
    before = load(qnn)
    before.class_names = None
    save(before, "unnamed")
    figures("train --from unnamed --data digits --limit 8 --epochs 1 --learning-rate 0 --out new")
    assert load("new").class_names == list("0123456789")
    assert torch.equal(load("new").head.weight, before.head.weight)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train --data digits --out nowhere/qnn", "no folder"),
        ("train --data digits --out .", "is a folder"),
        ("train --data cifar10 --out qnn", "--root"),
        ("train --data cifar10 --root . --out qnn", "cifar"),
        ("train --data digits --window 300 --out qnn", "1..255"),
        ("train --data digits --learning-rate -1 --out qnn", "learning_rate"),
        ("train --data digits --validation 9999 --out qnn", "validation"),
        ("train --data digits --from {qnn} --window 7 --out qnn", "--window is fixed"),
        ("demo --plot nowhere/raster.png", "no folder"),
        ("demo --plot raster.txt", ".png"),
        ("train --data digits --learning-rate 1e300 --out qnn", "learning_rate"),
        ("train --data cifar10 --root ~nobody-by-this-name --out qnn", "~nobody-by-this-name"),
        ("convert missing --out snn", "no model file"),
        ("convert {qnn} --out {qnn}", "also the input"),
        ("convert {qnn} --out snn --weight-bits 9", "2..8"),
        ("evaluate {qnn} --data cifar10 --root {data}", "fit each other"),
        ("predict {qnn} missing.png", "missing.png"),
        ("predict {qnn} {qnn}", "qnn.safetensors"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(
    command, message, qnn, data_root, capsys, tmp_path
):
    capsys.readouterr()
    assert main([*command.format(qnn=qnn, data=data_root).split(), "--json"]) == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert err.startswith(f"lapis-snn {command.split()[0]}: error: ")
    assert message in err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "option", ["--device cuda:99", "--device toaster", "--epochs 0", "--seed x"]
)
def test_a_bad_option_is_named(option, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *option.split()])
    assert f"argument {option.split()[0]}" in capsys.readouterr().err


def test_a_name_that_begins_with_a_tilde_is_an_ordinary_file(figures, qnn, tmp_path):
    (picture,) = write_digits(tmp_path, (3,), 1)
    picture.rename("~three.png")
    figures(f"convert {qnn} --out ~snn-draft")
    assert figures("predict ~snn-draft ~three.png")["predictions"][0]["class"] == "3"


def test_a_read_only_file_is_not_replaced(qnn, tmp_path, monkeypatch, capsys):
    (tmp_path / "kept").write_text("mine")
    # Mode bits do not bind root.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert main(f"convert {qnn} --out kept".split()) == 1
    assert "read-only" in capsys.readouterr().err
    assert (tmp_path / "kept").read_text() == "mine"


def test_a_name_that_the_terminal_cannot_show_is_escaped(qnn, tmp_path, monkeypatch):
    (picture,) = write_digits(tmp_path, (3,), 1)
    picture.rename("三.png")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(f"predict {qnn} 三.png".split()) == 0
    assert sys.stdout.buffer.getvalue().startswith(rb"\u4e09.png: 3 ")


def test_a_reader_that_has_gone_is_no_failure(qnn, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        assert main(f"evaluate {qnn} --data digits --limit 1".split()) == 0


@pytest.mark.parametrize("allocate", [torch.empty, np.empty])
def test_running_out_of_memory_gets_a_message(allocate, monkeypatch, capsys):
    monkeypatch.setattr(predict, "run", lambda args: allocate(2**58))
    assert main(["predict", "model", "image"]) == 1
    assert "out of memory" in capsys.readouterr().err


def test_a_checkpoint_that_is_no_state_dict_is_not_exported(capsys):
    torch.save([1, 2], "list.pt")
    assert main(["export", "list.pt", "--to", "lava", "--out", "net"]) == 1
    assert "net.state_dict()" in capsys.readouterr().err


def stop_before_saving(command, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(train_command, "save_with_notes", interrupt)
        assert main(command.split()) == 130


def test_a_checkpoint_resumes_on_no_other_pictures_classes_or_model(tmp_path, monkeypatch, capsys):
    written = write_digits(tmp_path / "pictures", (3, 7), 12)
    train = "train --data folder --root pictures --epochs 1"
    assert main(f"{train} --window 3 --out start".split()) == 0
    stop_before_saving(f"{train} --from start --out new", monkeypatch)

    def refusal(options="--from start"):
        assert main(f"{train} {options} --out new --resume".split()) == 1
        return capsys.readouterr().err

    assert "window=3" in refusal("")
    assert main(f"{train} --window 3 --seed 1 --out other".split()) == 0
    assert "origin was --from" in refusal("--from other")
    (tmp_path / "pictures/7").rename("pictures/8")
    assert "the classes were 3, 7" in refusal()
    (tmp_path / "pictures/8").rename("pictures/7")
    first = next(iter(written))
    original = first.read_bytes()
    Image.new("L", (8, 8)).save(first)
    assert "the samples were others" in refusal()
    first.write_bytes(original)
    (tmp_path / "pictures").rename("moved")
    assert main(f"{train} --root moved --from start --out new --resume".split()) == 0
    assert load("new").architecture.window == 3


def test_a_finished_run_is_not_trained_again(figures, tmp_path, capsys):
    command = "train --data digits --limit 16 --epochs 1 --out qnn --resume"
    first, before = figures(command), (tmp_path / "qnn").stat()
    assert figures(command) == first | {"history": []}
    assert main(f"{command} --epochs 2".split()) == 1
    assert "epochs was 1" in capsys.readouterr().err
    assert (tmp_path / "qnn").stat().st_ino == before.st_ino


def test_two_runs_cannot_share_an_output(monkeypatch, capsys):
    command, statuses = (
        ["train", "--data", "digits", "--limit", "16", "--epochs", "1", "--out", "qnn"],
        [],
    )
    train = train_command.train

    def train_beside_another(*args, **options):
        statuses.append(main(command))
        return train(*args, **options)

    monkeypatch.setattr(train_command, "train", train_beside_another)
    assert (main(command), statuses) == (0, [1])
    assert "another run is writing qnn" in capsys.readouterr().err


def test_a_test_folder_is_scored_whole_and_a_stray_file_is_one_line(qnn, tmp_path, capsys):
    write_digits(tmp_path / "pets/test", (3, 7), 20)
    (tmp_path / "pets/test/notes.txt").touch()
    capsys.readouterr()
    assert main(f"evaluate {qnn} --data folder --root pets/test".split()) == 0
    out, err = capsys.readouterr()
    assert "on 20 test samples" in out
    layout, warning = err.splitlines()
    assert layout.startswith("all of pets/test is for testing")
    assert warning.startswith("warning: ignored pets/test/notes.txt")


def test_a_name_cannot_steer_the_terminal_or_spoil_a_plot(qnn, tmp_path, capsys):
    model = load(qnn)
    model.class_names = [f"$\\{n}\x1b[2J\n\udcff" for n in range(10)]
    save(model, "odd")
    (picture,) = write_digits(tmp_path, (3,), 1)
    assert main(["predict", "odd", str(picture)]) == 0
    assert main(["predict", "odd", "\x1b[2J.png"]) == 1
    for text in capsys.readouterr():
        assert text.endswith("\n") and text[:-1].isprintable() and r"\x1b[2J" in text
    figure = plot.spikes_and_attention(to_snn(freeze(model)), torch.rand(1, 8, 8))
    plot.write(figure, "odd.svg")
    assert ElementTree.parse("odd.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    "table", ['{"add_8": 1e308}', '{"add_8": 1e-320}', "[" * 9999, " " * 2**17], ids=len
)
def test_prices_past_their_limits_get_one_message(qnn, table, tmp_path, capsys):
    (tmp_path / "prices").write_text(table)
    assert main(f"evaluate {qnn} --data digits --energy --prices prices".split()) == 1
    assert "error: prices " in capsys.readouterr().err
