"""The README's blocks run in order in one shell, in a fresh clone and its own new environment."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from lapis_snn import load
from tests.support import ROOT, need


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder := tmp_path / "clone"], check=True)
    yield folder
    # The environment takes some gigabytes, and pytest keeps its last three folders.
    shutil.rmtree(folder / ".venv", ignore_errors=True)


def a_newcomers_variables(folder):
    """They have ``python``, and nothing of the environment in which this test runs."""
    folder.mkdir()
    (folder / "python").symlink_to(Path(sys.executable).resolve())
    path = [x for x in os.get_exec_path() if not shutil.which("lapis-snn", path=x)]
    ours = ("PYTHON", "VIRTUAL_ENV", "LAPIS_SNN", "MPLBACKEND")
    return {name: x for name, x in os.environ.items() if not name.startswith(ours)} | {
        "PATH": os.pathsep.join([str(folder), *path]),
        # To save time, pip takes the torch that it has fetched before, and compiles no bytecode.
        "PIP_CONSTRAINT": str(ROOT / ".ci" / "constraints.txt"),
        "PIP_COMPILE": "false",
    }


def save_small_twin(name, folder):
    """The published model's classes and processor, with one narrow block of random weights."""
    transformers = need("transformers")
    narrow = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=1, **narrow)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    transformers.AutoImageProcessor.from_pretrained(name).save_pretrained(folder)


def as_script(readme):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", readme)
    assert {language for language, _ in blocks} == {"sh", "python"}
    return "".join(x if kind == "sh" else f"python - <<'END'\n{x}END\n" for kind, x in blocks)


def test_the_readme_works_as_typed_in_a_fresh_clone(clone, tmp_path):
    script = as_script((clone / "README.md").read_text("utf-8"))
    (published,) = set(re.findall(r"hf:(\S+)", script))
    save_small_twin(published, tmp_path / "small")
    script = script.replace(published, str(tmp_path / "small"))
    # .ci/check_installed.py runs the demo at its full length.
    script = script.replace("bootstrap.py demo", "bootstrap.py demo --epochs 1")

    run = subprocess.run(
        ["bash", "-e", "-c", script],
        cwd=clone,
        env=a_newcomers_variables(tmp_path / "bin"),
        stdout=subprocess.PIPE,
        text=True,
    )
    print(run.stdout)
    assert run.returncode == 0

    for name in re.findall(r"--out (\S+)", script):
        assert load(clone / name).class_names
    for name in re.findall(r"--plot (\S+)", script):
        Image.open(clone / name).verify()
    assert re.search(r"the SNN against its integer network: 0 mismatches", run.stdout)
    assert re.search(r"(?m)^samples/cat.png: \w", run.stdout)
    assert float(re.search(r"([\d.]+)% on 100 test samples", run.stdout)[1]) > 70
    # The recording is of a 7.
    assert re.findall(r"(?m)^\d+ ms: (\d)$", run.stdout)[-1] == "7"
    assert not subprocess.check_output(["git", "status", "--porcelain"], cwd=clone)
