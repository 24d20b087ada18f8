"""Folders and class names of pretrained models."""

import pytest

from lapis_snn.cli.class_names import find_labels
from lapis_snn.converters import load_pretrained
from lapis_snn.datasets.model_data import names_in_order
from tests.support import need

timm = need("timm")


def test_imagenets_folders_allow_for_a_background_class():
    describe = timm.data.ImageNetInfo().index_to_description
    names = ["background", *map(describe, range(1000))]
    for folders in (["0", "1", "999"], ["n01440764", "n01443537", "n15075141"], ["1", "2", "1000"]):
        found = [names[label].split(",")[0] for label in find_labels(folders, names)]
        assert found == ["tench", "goldfish", "toilet tissue"]
    assert find_labels(["background", "goldfish"], names) == [0, 2]
    assert find_labels(["0", "1"], ["background", "cat"]) == [0, 1]


def test_timms_label_names_may_be_a_dict(tmp_path):
    small = {"img_size": 32, "embed_dim": 12, "depth": 1}
    model = timm.create_model("vit_tiny_patch16_224", num_classes=2, **small)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    names = {"label_names": {"1": "dog", "0": "cat"}}
    timm.models.save_for_hf(model, tmp_path, names, small, safe_serialization=True)
    assert load_pretrained(str(tmp_path)).class_names == ["cat", "dog"]


def test_a_dict_of_names_with_a_gap_is_refused():
    with pytest.raises(ValueError, match="must number them 0 to 1"):
        names_in_order({0: "cat", 2: "dog"})
