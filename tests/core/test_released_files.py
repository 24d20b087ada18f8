"""Files that earlier releases wrote, with what they gave then. None is ever written again."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from lapis_snn import load, save
from lapis_snn.converters import freeze, to_snn, verify
from lapis_snn.datasets import EventPreprocessing, Preprocessing, load_split
from lapis_snn.datasets.model_data import TrainingSamples
from lapis_snn.graph import NODE_TYPES
from lapis_snn.storage.container import FORMAT_VERSION
from lapis_snn.training import Recipe, train
from lapis_snn.training.evaluation import take
from lapis_snn.uncert import find_handle
from tests.core.networks import small_vit

FORMATS = Path(__file__).parent / "formats"
FILES = sorted(f"{path.parent.name}/{path.stem}" for path in FORMATS.glob("*/*.safetensors"))
X = torch.arange(180.0).sin().view(3, 2, 6, 5)
SENTENCES = torch.tensor([[1, 5, 2, 7, 3, 4], [1, 6, 6, 2, 0, 0], [1, 3, 0, 0, 0, 0]])


def opened(file):
    return load(FORMATS / f"{file}.safetensors")


def logits_when_written(file):
    version, name = file.split("/")
    return torch.tensor(json.loads((FORMATS / version / "logits.json").read_text())[name])


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", ["lapis_vit", "quantized", "integer", "spiking"])
def test_each_format_keeps_a_file_of_each_kind(version, kind):
    assert f"{version}/{kind}" in FILES


@pytest.mark.parametrize("file", FILES)
def test_a_file_gives_the_logits_that_it_gave_when_written_also_when_saved_again(file, tmp_path):
    model, x = opened(file), SENTENCES if "/text_" in file else X
    torch.testing.assert_close(model(x), logits_when_written(file))
    save(model, tmp_path / "again")
    assert torch.equal(load(tmp_path / "again")(x), model(x))


def test_class_names_come_back():
    assert opened("1/tokens_spiking").class_names == ["chat", "犬", "=1+1", "$x$"]


def test_each_type_of_node_is_in_some_file():
    frozen = [opened(file) for file in FILES if file.endswith(("integer", "spiking"))]
    assert {type(node) for network in frozen for node in network} == set(NODE_TYPES)


def test_what_a_model_knows_of_its_data_comes_back():
    model = opened("3/lapis_vit")
    assert model.trained_on == TrainingSamples(frozenset({-(2**63), 7, 2**63 - 1}))
    assert model.preprocessing == EventPreprocessing(
        (2, 6, 5), (346, 260, 2), "first-spike", 15, "ms", "time", cut_out=True, camera="left"
    )
    assert load(FORMATS / "3" / "photographs.model").preprocessing == Preprocessing(
        (3, 2, 2), (0.1, 0.2, 0.3), (0.4, 0.5, 0.6), 1.25, False, "bicubic", True, (1, 2, 3), True
    )


def test_a_network_for_loihi_keeps_its_target():
    assert list(opened("3/loihi_integer"))[-1].target == "loihi"


def test_signed_codes_dead_zones_and_shared_copies_come_back():
    integer_net, snn = opened("3/integer"), opened("3/spiking")
    assert verify(integer_net, snn, [X])
    neurons = snn["blocks.0.norm2.codes"]
    assert (neurons.signed, neurons.spared_tokens, neurons.dead_zone.item()) == (True, 1, 14)
    keys, copies = (snn[f"blocks.0.self_attn.mix.{name}"] for name in ("k", "k.copies"))
    assert copies.shape[-1] == 4 * keys.shape[-1]


@pytest.mark.parametrize("name", ["tokens", "image"])
def test_an_old_qnn_freezes_to_what_it_froze_to(name):
    expected = logits_when_written(f"1/{name}_integer")
    found = freeze(opened(f"1/{name}_quantized"))(X)
    # A finer or coarser unit may tip a rounding, and these networks are very narrow.
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", ["tokens", "image", "streams"])
def test_an_old_integer_network_equals_its_old_snn_and_a_new_one(name):
    integer_net = opened(f"1/{name}_integer")
    assert verify(integer_net, opened(f"1/{name}_spiking"), [X])
    assert verify(integer_net, to_snn(integer_net), [X])


@pytest.mark.parametrize("name", ["pruned_lapis_vit", "pruned_quantized", "merged_spiking"])
def test_a_pruned_file_still_holds_its_whole_network(name):
    model = opened(f"2/{name}")
    find_handle(model).remove()
    assert not torch.allclose(model(X), logits_when_written(f"2/{name}"))


@pytest.mark.parametrize("version", [str(x) for x in range(1, FORMAT_VERSION + 1)])
def test_an_old_checkpoint_resumes_to_the_end_of_its_unbroken_run(version, tmp_path):
    checkpoint = shutil.copy(FORMATS / version / "run.checkpoint", tmp_path)
    expected = json.loads((FORMATS / version / "run.json").read_text())
    # Other initial weights than the run's, so that only the checkpoint can lead to its end.
    torch.manual_seed(1)
    model = small_vit(image_size=(8, 8), channels=1, classes=10, blocks=1, halvings=2)
    digits, recipe = take(load_split("digits", train=True), 8), Recipe(epochs=3, averaging=0.5)
    with pytest.warns(UserWarning, match="did not record") if version == "1" else nullcontext():
        history = train(model, digits, recipe, checkpoint=checkpoint, resume=True)
    assert [record["loss"] for record in history] == pytest.approx(expected["losses"], abs=0.01)
    assert model.head.bias.tolist() == pytest.approx(expected["head.bias"], abs=2e-4)
