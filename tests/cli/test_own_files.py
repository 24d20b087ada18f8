"""A command replaces the files that lapis-snn wrote, and no other."""

import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from matplotlib.figure import Figure
from PIL import Image

from lapis_snn import load, plot, save
from lapis_snn.cli import COMMANDS, main
from lapis_snn.cli.own_files import is_ours
from lapis_snn.converters import export_lava, export_nir, export_vectors, freeze, quantize, to_snn
from tests.support import ROOT, need

PICTURES = ("png", "jpg", "jpeg", "svg", "pdf", "webp")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def qnn():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    return quantize(model, [torch.rand(16, 1, 8, 8)], window=15, input_window=15)


@pytest.mark.parametrize(
    "command",
    [
        "convert vit --calibrate pets --out vit/model.safetensors",
        "convert vit --calibrate pets --out snn --save-qnn vit/model.safetensors",
        "convert vit --calibrate pets --out vit/config.json",
        "train --from vit --data digits --out vit/model.safetensors",
        "train --data digits --resume --out link",
        "predict qnn --plot a.jpg b.jpg",
        "evaluate qnn --data digits --energy --plot a.jpg",
        "export qnn --to vectors --out a.jpg",
        "demo --plot a.jpg",
        "demo --out a.jpg",
    ],
)
def test_a_users_file_is_refused_before_any_work(command, tmp_path, monkeypatch, capsys):
    (tmp_path / "vit").mkdir()
    safetensors.torch.save_file(
        {"weight": torch.ones(3)}, "vit/model.safetensors", {"format": "pt"}
    )
    (tmp_path / "vit/config.json").write_text("{}")
    (tmp_path / "link").symlink_to("vit/model.safetensors")
    Image.new("RGB", (8, 8)).save("a.jpg")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    monkeypatch.setattr(COMMANDS[command.split()[0]], "run", pytest.fail)
    assert main(command.split()) == 1
    assert "pass --force" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_force_replaces_a_users_file_but_never_the_input(qnn, tmp_path):
    save(qnn, "qnn")
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "empty").touch()
    for out in ("notes --force", "notes", "empty"):
        assert main(f"convert qnn --out {out}".split()) == 0
        assert load(out.split()[0]).window == 15
    assert main(["convert", "qnn", "--out", "qnn", "--force"]) == 1


def test_a_users_file_named_like_a_checkpoint_outlives_the_run(tmp_path, capsys):
    (tmp_path / "qnn.checkpoint").write_text("mine")
    for options in ("", "--resume", "--force"):
        assert main(f"train --data digits --limit 8 --epochs 1 --out qnn {options}".split()) == 1
        assert "qnn.checkpoint" in capsys.readouterr().err
    assert (tmp_path / "qnn.checkpoint").read_text() == "mine"


@pytest.mark.parametrize("form", PICTURES)
def test_our_plot_is_told_from_any_other_of_matplotlibs(form, tmp_path):
    figure = Figure((1, 1))
    plot.write(figure, f"ours.{form}")
    figure.savefig(f"theirs.{form}")
    assert is_ours(tmp_path / f"ours.{form}")
    assert not is_ours(tmp_path / f"theirs.{form}")


def test_every_export_is_told_from_other_files_of_its_format(qnn, tmp_path):
    h5py, nir = need("h5py"), need("nir")
    snn = to_snn(freeze(qnn))
    export_vectors(snn, torch.rand(2, 1, 8, 8), "ours.npz")
    export_lava(snn, "ours.h5")
    export_nir(torch.nn.Sequential(torch.nn.Linear(2, 2)), "ours.nir")
    np.savez("theirs.npz", graph=np.eye(2))
    with h5py.File("theirs.h5", "w") as file:
        file["layer/0/type"] = "dense"
    nir.write("theirs.nir", nir.NIRGraph.from_list(nir.Linear(np.eye(2))))
    with zipfile.ZipFile("theirs.zip", "w") as archive:
        archive.write("ours.h5")
    shutil.make_archive("theirs", "tar", base_dir="ours.npz")
    found = {path.name: is_ours(path) for path in tmp_path.iterdir()}
    assert len(found) == 8
    assert found == {name: name.startswith("ours") for name in found}


def test_the_files_of_earlier_releases_are_ours():
    need("h5py")
    paths = [x for x in ROOT.glob("tests/core/formats/*/*") if x.suffix != ".json"]
    assert len(paths) > 20
    assert all(map(is_ours, paths))
