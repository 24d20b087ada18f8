"""The ``lapis-snn`` lines of each page run in order, on a few samples and for one epoch."""

import re
import shlex

import pytest
from PIL import Image

from lapis_snn.cli import main
from tests.test_docs import MANUAL, blocks


def commands(page):
    lines = re.findall(r"^lapis-snn ([a-z].*)", "".join(blocks(page, "sh")), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def small_model():
    """It stands in for a pretrained model, whose conversion takes minutes."""
    from tests.cli.test_pretrained import save_vit

    save_vit("small-vit", names=["ant", "cat", "dog"])
    return "hf:small-vit"


def shortened(command):
    options = ["--epochs", "1"] if command[0] in ("demo", "train") else []
    command = [small_model() if word.startswith("hf:") else word for word in command]
    return command + options + (["--limit", "16"] if "--data" in command else [])


@pytest.fixture
def a_users_folder(data_root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").symlink_to(data_root)
    photographs = sorted(data_root.glob("imagenet/*/*"))
    names = ["cat.jpg", "ship.png", "photo.jpg"]
    names += [f"pictures/{label}/{index}.jpg" for label in ("cat", "dog") for index in range(3)]
    names += [f"photos/{index}.jpg" for index in range(12)]
    for name, photograph in zip(names, photographs, strict=False):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.open(photograph).save(name)
    return tmp_path


@pytest.mark.parametrize("page", [*filter(commands, MANUAL)], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, a_users_folder):
    for command in commands(page):
        assert main(shortened(command)) == 0, command
        for option in {"--out", "--plot"} & set(command):
            assert (a_users_folder / command[command.index(option) + 1]).is_file()
