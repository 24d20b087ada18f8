"""``convert`` on models of timm and transformers, and the other commands on what it saves."""

import json
import shutil
import sys

import pytest
import torch
from PIL import Image

from lapis_snn import load, plot
from lapis_snn.cli import main
from lapis_snn.cli.class_names import find_labels
from lapis_snn.converters import freeze, load_pretrained, quantize, to_snn, verify
from tests.quantize.support import relative_error
from tests.support import need

timm, transformers = need("timm"), need("transformers")

NAMES = ["tench, Tinca tinca", "goldfish", "crane", "crane, the bird"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}


@pytest.fixture(scope="module")
def photos(data_root):
    return sorted(data_root.glob("photos/*/*"))


@pytest.fixture
def folder(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for at, path in enumerate(photos[:24]):
        (tmp_path / "photos" / str(at % 3)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "photos" / str(at % 3))
    return tmp_path


def save_vit(path, names=NAMES):
    config = transformers.ViTConfig(
        patch_size=16, intermediate_size=32, id2label=dict(enumerate(names)), **SMALL
    )
    transformers.ViTForImageClassification(config).save_pretrained(path)
    transformers.ViTImageProcessor(size=32).save_pretrained(path)


def save_dinov2(path):
    transformers.Dinov2Model(transformers.Dinov2Config(patch_size=16, **SMALL)).save_pretrained(
        path
    )
    transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32).save_pretrained(path)


def save_timm(path):
    small = {"img_size": 32, "embed_dim": 12, "depth": 1, "reg_tokens": 2, "init_values": 0.5}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=4, **small)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(model, path, {"label_names": NAMES}, small, safe_serialization=True)


def run(command, capsys):
    capsys.readouterr()
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("save", "name"), [(save_vit, "hf:model"), (save_dinov2, "model"), (save_timm, "model")]
)
def test_a_saved_model_converts_with_no_labels(save, name, folder, capsys):
    save(folder / "model")
    found = run(f"convert {name} --calibrate photos --out snn --save-qnn qnn", capsys)
    assert (found["mismatches"], found["window"]) == (0, 63)
    assert found["advice"] == ["--attention dot", "--window 127", "--distill 2"]
    assert (found["agreement"] is None) == (save is save_dinov2)
    model, snn = load_pretrained(name), load("snn")
    # Random weights give results that hardly vary, so the reported error is the larger.
    x = torch.stack([model.preprocessing(path) for path in folder.glob("photos/*/*")])
    assert relative_error(snn(x), model(x)) < min(0.2, found["error"])
    assert (snn.class_names, snn.preprocessing) == (model.class_names, model.preprocessing)
    assert (snn.input_window, load("qnn").preprocessing) == (255, model.preprocessing)


def test_predict_and_evaluate_prepare_photographs_as_the_model_wants_them(folder, capsys):
    save_vit("model")
    run("convert model --calibrate photos --attention dot --window 255 --out snn", capsys)
    paths = sorted(folder.glob("photos/*/*"))
    processor = transformers.AutoImageProcessor.from_pretrained("model")
    model = transformers.ViTForImageClassification.from_pretrained("model")
    pixels = processor([Image.open(x).convert("RGB") for x in paths], return_tensors="pt")
    expected = model(**pixels).logits.softmax(1)
    found = run(f"predict snn {' '.join(map(str, paths))}", capsys)["predictions"]
    for row, prediction in zip(expected, found, strict=True):
        assert prediction["probability"] == pytest.approx(row.max().item(), abs=0.005)
        assert prediction["class"] == NAMES[prediction["label"]]

    right = sum(x["label"] == int(path.parent.name) for x, path in zip(found, paths, strict=True))
    score = {"accuracy": right / 24, "samples": 24}
    assert run("evaluate snn --data folder --root photos", capsys) == score
    for old, new in enumerate(("Tinca_tinca", "goldfish", "crane")):
        (folder / "photos" / str(old)).rename(folder / "photos" / new)
    assert run("evaluate snn --data folder --root photos", capsys) == score
    plot.spikes_and_attention(load("snn"), pixels["pixel_values"][0]).savefig("spikes.png")


def test_class_folders_are_found_by_wordnet_id_and_never_guessed():
    assert find_labels(["n01440764", "n15075141", "n99999999"], ["x"] * 1000) == [0, 999, None]
    with pytest.raises(ValueError, match=r"classes \[2, 3\] alike"):
        find_labels(["Crane"], NAMES)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("hf:model", "needs --calibrate"),
        ("hf:model --calibrate nowhere", "no folder nowhere"),
        ("hf:model --calibrate model", "holds 0 images"),
        ("hf:model --calibrate few", "holds 1 images, but calibration needs at least 8"),
        ("hf:model --calibrate photos --window 256", "window must be"),
        ("hf:model --calibrate photos --save-qnn snn", "the same file"),
        ("timm:no_such_model --calibrate photos", "cannot load timm:no_such_model"),
        ("hf:photos --calibrate photos", "cannot load hf:photos"),
        ("cifar10-small --calibrate photos", "--calibrate is for a pretrained model"),
    ],
)
def test_a_mistake_gets_one_message_before_the_long_work(command, reason, folder, capsys):
    (folder / "model").mkdir()
    (folder / "few").mkdir()
    Image.new("RGB", (8, 8)).save("few/one.png")
    assert main(["convert", *command.split(), "--out", "snn"]) == 1
    assert reason in capsys.readouterr().err
    assert not (folder / "snn").exists()


def test_a_publishers_own_code_is_not_run(folder):
    (folder / "model").mkdir()
    (folder / "model" / "own.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "model" / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="cannot load"):
        load_pretrained("model")
    assert not (folder / "ran").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"lapis-snn\[transformers\]"):
        load_pretrained("hf:facebook/dinov2-small")


@torch.no_grad()
def test_the_first_blocks_of_a_pretrained_transformer_keep_their_features(photos):
    model = load_pretrained("hf:facebook/dinov2-small")
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/dinov2-small")
    pixels = processor(Image.open(photos[0]), return_tensors="pt")["pixel_values"][0]
    assert (model.preprocessing(photos[0]) - pixels).abs().mean() < 0.02

    model.encoder.layer = model.encoder.layer[:2]
    images = torch.stack([model.preprocessing(path) for path in photos[:28]])
    seen, unseen = torch.nn.functional.avg_pool2d(images, 2).split([24, 4])
    integer_net = freeze(quantize(model, [seen], 63, 6, input_window=255))
    # After two blocks the class token hardly varies between samples, so `compare` cannot judge it.
    assert relative_error(integer_net(unseen), model(unseen)) < 0.12
    assert verify(integer_net, to_snn(integer_net), [unseen[:1]])


def test_a_hugging_face_output_becomes_a_dict(tmp_path):
    save_vit(tmp_path)
    model = transformers.ViTForImageClassification.from_pretrained(tmp_path)
    batch = {"pixel_values": torch.randn(32, 3, 32, 32)}
    found = freeze(quantize(model, [batch], 255, attention="dot"))(**batch)
    assert list(found) == ["logits"]
    torch.testing.assert_close(found["logits"], model(**batch)["logits"], rtol=0, atol=0.01)
