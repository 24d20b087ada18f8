"""Test vectors, replayed by a test bench that knows only numpy and the manual."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from examples.replay_vectors import RULES, fired, replay, silenced
from lapis_snn import load, save
from lapis_snn.cli import main
from lapis_snn.converters import export_vectors, freeze, quantize, to_snn
from lapis_snn.datasets import load_split
from lapis_snn.graph import NODE_TYPES
from lapis_snn.models import lapis_vit
from lapis_snn.training.evaluation import batches
from lapis_snn.uncert import apply_uncert, find_handle
from tests.core.oracles import CASES
from tests.core.test_conformance import around
from tests.export.networks import digits, small_cnn, trained_snn
from tests.support import ROOT, run_example
from tests.uncert.test_one_pass import pruned_networks


def replayed(network, x, path):
    """The test bench's outputs, once each has been found to be the file's."""
    export_vectors(network, x, path)
    graph, values, arrays = replay(path)
    for node in network:
        np.testing.assert_array_equal(values[node.name], arrays[f"{node.name}/output"], node.name)
        if node.fires and node.inputs and type(node).__name__ != "Ladder":
            own = SimpleNamespace(**node.settings() | node.coding._asdict(), top=node.coding.top)
            own.dead_zone = arrays.get(f"{node.name}/dead_zone")
            times = fired(own, arrays[f"{node.name}/held"], arrays[f"{node.name}/fall"])
            times = times.swapaxes(1, 2) if type(node).__name__ in ("Attend", "Mix") else times
            times = times.reshape(-1, *node.shape)
            times = times if node.dead_zone is None else silenced(own, times)
            np.testing.assert_array_equal(times, values[node.name])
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


def test_numpy_replays_networks_that_prune_and_merge_tokens(tmp_path):
    for network, x in pruned_networks():
        export_vectors(network, x, tmp_path / "vectors.npz")
        _, values, arrays = replay(tmp_path / "vectors.npz")
        for name, found in values.items():
            np.testing.assert_array_equal(found, arrays[f"{name}/output"], name)
    find_handle(network).remove()
    apply_uncert(network, score=lambda tokens: tokens.sum((0, 3)))
    with pytest.raises(ValueError, match="subclass of TokenScore"):
        export_vectors(network, x, tmp_path / "vectors.npz")


class Gated(nn.Module):
    """Norms, attention, a GELU, a product, padding and a max pool."""

    def __init__(self):
        super().__init__()
        self.conv, self.gate, self.head = (
            nn.Conv2d(1, 8, 3, padding=1),
            nn.Linear(8, 8),
            nn.Linear(8, 10),
        )
        self.block = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.conv(nn.functional.pad(x, [1, 0, 1, 0])), 3)
        x = self.block(x.flatten(2).mT)
        return self.head((x * self.gate(x)).mean(1))


@pytest.mark.parametrize("attention", ["lapis", "dot"])
def test_numpy_replays_signed_spikes_and_dead_zones(attention, tmp_path):
    x = digits(32)[0]
    qnn = quantize(Gated().eval(), [x], 15, signed=True, sparsity=0.3, attention=attention)
    snn = to_snn(freeze(qnn))
    kinds = {type(node).__name__ for node in snn if node.signed}
    assert kinds >= {"Encode", "Conv", "MaxPool", "Norm", "Mix", "Ladder", "Product"}
    assert any(node.dead_zone is not None for node in snn if node.fires)
    assert replayed(snn, x[:4], tmp_path / "v.npz").tolist() == snn(x[:4]).tolist()


def test_the_manual_gives_the_arithmetic_of_every_type_of_node():
    page = (ROOT / "docs" / "reference" / "vectors.md").read_text("utf-8")
    ours = {x.__name__ for x in NODE_TYPES if x.__module__.startswith("lapis_snn.")}
    assert ours == set(RULES)
    assert "{literalinclude} ../../examples/replay_vectors.py" in page


def test_the_command_writes_the_vectors_of_a_data_set_or_of_an_array(tmp_path, capsys):
    snn, x = trained_snn(small_cnn(), steps=2), digits(5)[0]
    save(snn, tmp_path / "snn.safetensors")
    np.savez(tmp_path / "x.npz", x=x.numpy())
    line = f"export {tmp_path}/snn.safetensors --to vectors --out {tmp_path}/v.npz --json".split()
    assert main([*line, "--data", "digits", "--limit", "3"]) == 0
    assert json.loads(capsys.readouterr().out)["samples"] == 3
    assert main([*line, "--inputs", f"{tmp_path}/x.npz"]) == 0
    assert replay(tmp_path / "v.npz")[1]["logits"].tolist() == snn(x).tolist()


def test_the_example_passes_a_file_and_names_the_node_of_a_wrong_value(tmp_path, capsys):
    export_vectors(trained_snn(small_cnn(), steps=2), digits(2)[0], path := tmp_path / "v.npz")
    run_example("replay_vectors.py", path)
    assert "are equal" in capsys.readouterr().out
    arrays = replay(path)[2]
    arrays["3/output"].flat[5] ^= 1
    np.savez(path, **arrays)
    with pytest.raises(SystemExit, match="3: 1 of 512 values differ"):
        run_example("replay_vectors.py", path)


def test_hex_files_hold_every_array_as_words_in_twos_complement(tmp_path):
    snn, x, folder = trained_snn(small_cnn(), steps=2), digits(2)[0], tmp_path / "hex"
    export_vectors(snn, x, tmp_path / "v.npz", hex_folder=folder)
    graph, _, arrays = replay(tmp_path / "v.npz")
    index = json.loads((folder / "vectors.json").read_text())
    assert index["nodes"] == graph["nodes"] and {*index["arrays"], "graph"} == set(arrays)
    assert arrays["6/weight"].min() < 0
    for key, entry in index["arrays"].items():
        values, digits_in_a_word = arrays[key], 2 * arrays[key].itemsize
        assert (entry["type"], entry["shape"]) == (values.dtype.name, list(values.shape))
        numbers = values.view(np.uint32) if values.dtype == np.float32 else values
        words = [f"{int(n) % 16**digits_in_a_word:0{digits_in_a_word}x}" for n in numbers.flat]
        assert (folder / entry["file"]).read_text().split() == words


def test_hex_files_replace_an_earlier_export_and_nothing_else(tmp_path):
    x, path, folder = digits(2)[0], tmp_path / "v.npz", tmp_path / "hex"
    export_vectors(trained_snn(small_cnn(), steps=1), x, path, hex_folder=folder)
    (folder / "mine.hex").write_text("00")
    other = freeze(quantize(torch.nn.Linear(8, 2), [x]))
    export_vectors(other, x, path, hex_folder=folder)
    listed = json.loads((folder / "vectors.json").read_text())["arrays"].values()
    assert {file.name for file in folder.glob("*.hex")} == {
        "mine.hex",
        *(e["file"] for e in listed),
    }
    (folder / "vectors.json").write_text("[]")
    for place, message in ((folder, "not from export_vectors"), (path, "is a file")):
        with pytest.raises(ValueError, match=message):
            export_vectors(other, x, tmp_path / "new.npz", hex_folder=place)
    assert not (tmp_path / "new.npz").exists()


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
    assert list(tmp_path.iterdir()) == []
