"""A pretrained model gets the input, and gives the result, that its own library would."""

import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from sklearn.datasets import load_sample_image

from lapis_snn import load, save
from lapis_snn.converters import freeze, load_pretrained, quantize
from lapis_snn.converters.frontend.processors import matching_preprocessing
from lapis_snn.datasets import load_split
from tests.quantize.support import relative_error
from tests.support import need

timm, hf = need("timm"), need("transformers")

SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
VISION = SMALL | {"image_size": 32, "patch_size": 8}
PROCESSORS = {
    "ViT": {},
    "ViT bytes": {"do_rescale": False, "image_mean": [120.0] * 3, "image_std": [58.0] * 3},
    "ViT scalars": {"image_mean": 0.4, "image_std": 0.3, "size": {"height": 160, "width": 240}},
    "MobileViT": {"size": {"shortest_edge": 288}, "crop_size": 256},
    "MobileViT padded": {},
    "EfficientNet": {},
    "EfficientNet shifted": {"rescale_offset": True, "rescale_factor": 1 / 127.5},
    "Levit": {},
    "PoolFormer": {},
    "ConvNext": {"size": {"shortest_edge": 224}},
    "ConvNext stretched": {},
    "DeiT": {},
    "CLIP": {},
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A wide and a tall one. They are blurred, since the libraries round crops to whole pixels."""
    image = Image.fromarray(load_sample_image("china.jpg")).filter(ImageFilter.GaussianBlur(4))
    folder = tmp_path_factory.mktemp("photos") / "0"
    folder.mkdir()
    for angle in (0, 90):
        image.rotate(angle, expand=True).save(folder / f"{angle}.png")
    return sorted(folder.iterdir())


def stacked(process, photos):
    return torch.stack([process(photo) for photo in photos])


def save_resnet(folder):
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    hf.ResNetForImageClassification(config).save_pretrained(folder)


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_photograph_is_prepared_as_by_its_own_processor(name, photos, tmp_path):
    processor = getattr(hf, f"{name.split()[0]}ImageProcessor")(**PROCESSORS[name])
    save_resnet(tmp_path)
    processor.save_pretrained(tmp_path)
    expected = processor(list(map(Image.open, photos)), return_tensors="pt")["pixel_values"]
    found = stacked(load_pretrained(str(tmp_path)).preprocessing, photos)
    assert relative_error(found, expected) < 0.08


@pytest.mark.parametrize("crop", [0.9, 1.15])
@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_each_of_timms_crops_is_followed_and_saved(mode, crop, photos, tmp_path):
    settings = {"crop_mode": mode, "crop_pct": crop}
    model = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=settings)
    names = {"label_names": {"1": "dog", "0": "cat"}}
    timm.models.save_for_hf(model, tmp_path, names, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected, ours = stacked(transform, map(Image.open, photos)), load_pretrained(f"hf:{tmp_path}")
    assert ours.class_names == ["cat", "dog"]
    pooled = torch.nn.AdaptiveAvgPool2d(1)
    save(quantize(pooled, [expected], 127, preprocessing=ours.preprocessing), tmp_path / "qnn")
    preprocessing = load(tmp_path / "qnn").preprocessing
    assert relative_error(stacked(preprocessing, photos), expected) < 0.15
    folder = load_split("folder", photos[0].parent.parent, train=True, preprocessing=preprocessing)
    torch.testing.assert_close(folder[0][0], preprocessing(photos[0]))


def as_tensor(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1) / 255


@pytest.mark.parametrize(("side", "scaled"), [(224, 256), (224, 235), (32, 40), (384, 384)])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_the_crop_is_measured_to_the_pixel(side, scaled, mode):
    def process(image):
        kept = ImageOps.crop(ImageOps.fit(image, (scaled, scaled)), (scaled - side) // 2)
        return as_tensor(kept.convert("RGB"))[: len(mode), :side, :side]

    assert matching_preprocessing(process, len(mode), "bicubic").crop == side / scaled


@pytest.mark.parametrize(
    ("process", "reason"),
    [
        (lambda x: as_tensor(ImageOps.contain(x, (64, 64))), "takes one shape"),
        (lambda x: as_tensor(ImageOps.fit(x, (64, 64), centering=(0, 0))), "around the centre"),
        (lambda x: as_tensor(ImageOps.mirror(x).resize((64, 64))), "does more than"),
        (lambda x: as_tensor(x.resize((64, 64))).sqrt(), "does more than"),
        (lambda x: as_tensor(x.resize((64, 64))).roll(1, 0), "does more than"),
        (lambda x: (y := as_tensor(x.resize((64, 64)))) - y.mean(), "by its own values"),
    ],
)
def test_a_processor_that_we_cannot_match_is_refused(process, reason):
    with pytest.raises(ValueError, match=reason):
        matching_preprocessing(process, 3, "bicubic")


def clip_features(model, x):
    return model.visual_projection(model.vision_model(x).pooler_output)


@pytest.mark.parametrize(
    ("make", "features"),
    [
        (
            lambda: hf.CLIPModel(
                hf.CLIPConfig(text_config=SMALL, vision_config=VISION, projection_dim=8)
            ),
            clip_features,
        ),
        (
            lambda: hf.ViTMAEForPreTraining(
                hf.ViTMAEConfig(mask_ratio=0.0, decoder_num_hidden_layers=1, **VISION)
            ),
            lambda model, x: model.vit(x).last_hidden_state[:, 0],
        ),
        (
            lambda: hf.ViTMSNModel(hf.ViTMSNConfig(**VISION)),
            lambda model, x: model(x).last_hidden_state[:, 0],
        ),
        (
            lambda: hf.ConvNextModel(
                hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 8], depths=[1, 1])
            ),
            lambda model, x: model(x).pooler_output,
        ),
    ],
)
@torch.no_grad()
def test_a_model_with_no_classes_converts_to_its_features(make, features, tmp_path):
    model, x = make().eval(), torch.randn(16, 3, 32, 32)
    model.save_pretrained(tmp_path)
    hf.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    ours = load_pretrained(str(tmp_path))
    torch.testing.assert_close(ours(x), features(model, x), rtol=0, atol=1e-4)
    found = freeze(quantize(ours, [x], 127, attention="dot"))(x)
    assert relative_error(found, features(model, x)) < 0.06


def test_what_is_no_fault_of_the_network_is_named(tmp_path, monkeypatch):
    def refusal():
        with pytest.raises((ValueError, ImportError)) as caught:
            load_pretrained(str(tmp_path))
        assert "network is up" not in str(caught.value)
        return str(caught.value)

    hf.SiglipModel(hf.SiglipConfig(text_config=SMALL, vision_config=VISION)).save_pretrained(
        tmp_path
    )
    assert "holds all the files" in refusal()
    hf.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    assert "SiglipModel does not run on an image" in refusal()
    config = {"model_type": "yolos", "architectures": ["YolosForObjectDetection"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "YolosForObjectDetection gives neither classes nor" in refusal()
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": {}}))
    monkeypatch.setattr(timm, "__version__", "1.0.9")
    assert "upgrade it" in refusal()
