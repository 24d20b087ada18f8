"""Test vectors, replayed by a test bench that knows only numpy and the manual."""

import json

import numpy as np
import pytest
import torch

from lapis_snn import apply_uncert, load, save
from lapis_snn.cli import main
from lapis_snn.converters import export_vectors, freeze, to_snn
from lapis_snn.datasets import load_split
from lapis_snn.models import lapis_vit
from lapis_snn.training.evaluation import batches
from tests.core.oracles import CASES
from tests.core.test_conformance import around
from tests.export.networks import digits, small_cnn, trained_snn
from tests.export.replay import RULES, fired, replay
from tests.support import ROOT


def replayed(network, x, path):
    """The test bench's outputs, once each has been found to be the file's."""
    export_vectors(network, x, path)
    graph, values, arrays = replay(path)
    for node in network:
        np.testing.assert_array_equal(values[node.name], arrays[f"{node.name}/output"], node.name)
        if node.fires and node.inputs and type(node).__name__ != "Ladder":
            times = fired(node, arrays[f"{node.name}/held"], arrays[f"{node.name}/fall"])
            times = times.swapaxes(1, 2) if type(node).__name__ in ("Attend", "Mix") else times
            np.testing.assert_array_equal(times.reshape(-1, *node.shape), values[node.name])
    return values[graph["returns"]]


def test_numpy_gets_the_logits_of_the_shipped_model_from_its_vectors(data_root, tmp_path):
    snn = to_snn(freeze(load("cifar10-small")))
    x, _ = next(iter(batches(load_split("cifar10", data_root, train=False), range(2))))
    logits = replayed(snn, x, tmp_path / "vectors")
    assert logits.tolist() == snn(x).tolist()


@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_numpy_replays_every_type_of_node(make, tmp_path):
    network, x, _ = around(make())
    assert len(np.unique(replayed(network, x, tmp_path / "vectors.npz"))) > 3


def test_the_manual_gives_the_arithmetic_of_every_type_of_node():
    page = (ROOT / "docs" / "reference" / "vectors.md").read_text("utf-8")
    assert {make().node_type.__name__ for make in CASES} == set(RULES)
    assert [name for name in RULES if f"`{name}`" not in page] == []


def test_the_command_writes_the_vectors_of_a_data_set_or_of_an_array(tmp_path, capsys):
    snn, x = trained_snn(small_cnn(), steps=2), digits(5)[0]
    save(snn, tmp_path / "snn.safetensors")
    np.savez(tmp_path / "x.npz", x=x.numpy())
    line = f"export {tmp_path}/snn.safetensors --to vectors --out {tmp_path}/v.npz --json".split()
    assert main([*line, "--data", "digits", "--limit", "3"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 3
    assert main([*line, "--inputs", f"{tmp_path}/x.npz"]) == 0
    assert replay(tmp_path / "v.npz")[1]["logits"].tolist() == snn(x).tolist()


def test_what_has_no_vectors_is_refused_and_leaves_no_file(tmp_path):
    qnn, x = lapis_vit("tiny", image_size=4, channels=1, classes=10), torch.rand(2, 1, 4, 4)
    snn = to_snn(freeze(qnn))
    for model, batch, message in (
        (qnn, x, r"to_snn\(freeze\(qnn\)\)"),
        (snn, x * torch.nan, "NaN"),
        (snn, x[:0], "takes 1 to"),
        (snn, x[:1].expand(10**6, -1, -1, -1), "write several files"),
        (snn, x.flatten(1), r"shaped \[batch, 1, 4, 4\]"),
    ):
        with pytest.raises(ValueError, match=message):
            export_vectors(model, batch, tmp_path / "v.npz")
    with apply_uncert(snn, keep=0.5), pytest.raises(ValueError, match=r"uncert.*remove"):
        export_vectors(snn, x, tmp_path / "v.npz")
    assert list(tmp_path.iterdir()) == []
