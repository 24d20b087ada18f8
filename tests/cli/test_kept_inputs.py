"""Every command makes a model's input as its training did."""

import json

import pytest
import torch

from lapis_snn import save
from lapis_snn.cli import main
from lapis_snn.converters import freeze, quantize, to_snn
from lapis_snn.datasets import Preprocessing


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
