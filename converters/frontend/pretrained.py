"""Pretrained image models of Hugging Face's transformers and of timm, by name or from a folder."""

import json
from typing import Any

from PIL import Image
from torch import Tensor, nn

from lapis_snn.common.extras import require
from lapis_snn.common.files import as_path
from lapis_snn.datasets.model_data import names_in_order
from lapis_snn.datasets.preprocessing import Preprocessing

_PREFIXES = ("hf:", "timm:")


def names_pretrained(name: str) -> bool:
    """Whether ``name`` stands for a float model, and not for a file that `save` wrote."""
    return name.startswith(_PREFIXES) or (as_path(name) / "config.json").is_file()


def load_pretrained(name: str) -> nn.Module:
    """A float model that takes a batch of images, and gives logits or, with no head, features.

    It has ``class_names`` and ``preprocessing``, which conversion and saved files keep. No code of
    the model's publisher is run.

    Args:
        name: ``"hf:NAME"``, ``"timm:NAME"``, or a folder that either library saved.
    """
    if not names_pretrained(name):
        raise ValueError(
            f"{name} is no pretrained model; name one as hf:NAME or timm:NAME, or give the folder "
            "that holds its config.json"
        )
    library, _, source = name.partition(":") if name.startswith(_PREFIXES) else ("", "", name)
    folder = as_path(source)
    if folder.is_dir():
        source = str(folder)
    try:
        if not library:
            saved_by_timm = "pretrained_cfg" in json.loads((folder / "config.json").read_bytes())
            library = "timm" if saved_by_timm else "hf"
        if library == "hf":
            return _from_transformers(require("transformers", "transformers"), source).eval()
        hub = "local-dir:" if folder.is_dir() else "hf-hub:" if "/" in source else ""
        return _from_timm(require("timm", "timm"), hub + source).eval()
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        # The libraries and their clients raise errors of many kinds for the same few causes.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"cannot load {name} ({cause}); check that it names an image model on huggingface.co "
            "and that the network is up, or download it and give its folder"
        ) from error


def _from_timm(timm: Any, source: str) -> nn.Module:
    model = timm.create_model(source, pretrained=True)
    data = timm.data.resolve_model_data_config(model)
    model.preprocessing = Preprocessing(
        tuple(data["input_size"]),
        tuple(data["mean"]),
        tuple(data["std"]),
        crop=min(1.0, data["crop_pct"]),
        stretch=data["crop_mode"] == "squash",
        interpolation=data["interpolation"],
    )
    names = model.pretrained_cfg.get("label_names")
    model.class_names = names_in_order(names) if names else None
    if model.class_names is None and (subset := timm.data.infer_imagenet_subset(model)):
        describe = timm.data.ImageNetInfo(subset).index_to_description
        model.class_names = [describe(index) for index in range(model.num_classes)]
    return model


def _from_transformers(transformers: Any, source: str) -> nn.Module:
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    classifies = any("ForImageClassification" in name for name in config.architectures or [])
    auto = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    model, found = auto.from_pretrained(source, trust_remote_code=False, output_loading_info=True)
    if untrained := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise ValueError(f"it has no weights for {untrained[0]}")
    pools = not found["missing_keys"]
    # A hook, and no wrapper, leaves each layer its own path.
    model.register_forward_hook(_logits if classifies else _pooled if pools else _class_token)
    model.class_names = (
        [config.id2label[x] for x in range(config.num_labels)] if classifies else None
    )
    model.preprocessing = _preprocessing(processor, getattr(config, "num_channels", 3))
    return model.float()


def _logits(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output.logits


def _pooled(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output.pooler_output.flatten(1)


def _class_token(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output.last_hidden_state[:, 0]


def _preprocessing(processor: Any, channels: int) -> Preprocessing:
    """What an image processor's settings amount to."""
    size = dict(processor.size)
    side = size.get("shortest_edge")
    resized = height, width = (side, side) if side else (size["height"], size["width"])
    crop, stretch = 1.0, not side
    if getattr(processor, "do_center_crop", False):
        height, width = (dict(processor.crop_size)[key] for key in ("height", "width"))
        crop = min(1.0, height / resized[0])
    elif side and getattr(processor, "crop_pct", None):
        # ConvNeXt's and ResNet's processor, which stretches large images instead.
        crop, stretch = (processor.crop_pct, False) if side < 384 else (1.0, True)
    mean, std = (0.0,) * channels, (1.0,) * channels
    if getattr(processor, "do_normalize", False):
        mean, std = tuple(processor.image_mean), tuple(processor.image_std)
    interpolation = Image.Resampling(int(processor.resample)).name.lower()
    return Preprocessing((channels, height, width), mean, std, crop, stretch, interpolation)
