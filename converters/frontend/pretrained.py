"""Pretrained image models of Hugging Face's transformers and of timm, by name or from a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.torch_version import TorchVersion

from lapis_snn.common.extras import require
from lapis_snn.common.files import as_path
from lapis_snn.converters.frontend.processors import matching_preprocessing

_PREFIXES = ("hf:", "timm:")
# What follows "For" in the names of classes whose head served only their training.
_GIVE_FEATURES = ("", "PreTraining", "MaskedImageModeling")


def names_pretrained(name: str) -> bool:
    """Whether ``name`` stands for a float model, and not for a file that `save` wrote."""
    return name.startswith(_PREFIXES) or (as_path(name) / "config.json").is_file()


def load_pretrained(name: str) -> nn.Module:
    """A float model that takes a batch of images, and gives logits or, with no head, features.

    It has ``class_names`` and ``preprocessing``, which conversion and saved files keep. The second
    is checked against the library's own processor. No code of the model's publisher is run.

    A model whose processor cannot be matched is refused. CLIP gives its image embedding.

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
    with _loading(name, is_local=folder.is_dir()):
        if not library:
            saved_by_timm = "pretrained_cfg" in json.loads((folder / "config.json").read_bytes())
            library = "timm" if saved_by_timm else "hf"
        if library == "timm" or _is_timms(source):
            return _from_timm(source, is_local=folder.is_dir())
        return _from_transformers(source)


@contextmanager
def _loading(name: str, is_local: bool) -> Iterator[None]:
    """The libraries and their clients raise errors of many kinds for the same few causes."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        advice = "load it in Python, and give quantize the part that you need"
        if not isinstance(error, ValueError | AttributeError | TypeError | KeyError):
            advice = (
                "check that the folder holds all the files of an image model"
                if is_local
                else "check that it names an image model on huggingface.co and that the network is "
                "up, or download it and give its folder"
            )
        raise ValueError(f"cannot load {name} ({cause}); {advice}") from error


def _is_timms(source: str) -> bool:
    transformers = require("transformers", "transformers")
    return "pretrained_cfg" in transformers.PretrainedConfig.get_config_dict(source)[0]


def _from_timm(source: str, is_local: bool) -> nn.Module:
    timm = require("timm", "timm")
    if is_local and timm.__version__ < TorchVersion("1.0.16"):
        raise ImportError(f"timm {timm.__version__} cannot open a folder; upgrade it to 1.0.16")
    hub = "local-dir:" if is_local else "hf-hub:" if "/" in source else ""
    model = timm.create_model(hub + source, pretrained=True).eval()
    data = timm.data.resolve_model_data_config(model)
    model.preprocessing = matching_preprocessing(
        timm.data.create_transform(**data), data["input_size"][0], data["interpolation"]
    )
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        names = [names.get(str(index), str(index)) for index in range(model.num_classes)]
    if names is None and (subset := timm.data.infer_imagenet_subset(model)):
        describe = timm.data.ImageNetInfo(subset).index_to_description
        names = [describe(index) for index in range(model.num_classes)]
    model.class_names = names
    return model


def _from_transformers(source: str) -> nn.Module:
    transformers = require("transformers", "transformers")
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    tasks = {name.partition("For")[2]: name for name in config.architectures or []}
    classifies = any(task.startswith("ImageClassification") for task in tasks)
    if not classifies and (others := [tasks[x] for x in tasks if x not in _GIVE_FEATURES]):
        raise ValueError(f"{others[0]} gives neither classes nor one vector of features an image")
    processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    resample = getattr(processor, "resample", Image.Resampling.BILINEAR)
    preprocessing = matching_preprocessing(
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        getattr(getattr(config, "vision_config", config), "num_channels", 3),
        Image.Resampling(int(resample)).name.lower(),
    )

    kind = transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
    read_result: Any = _logits if classifies else _pooled
    if not classifies and config.model_type == "clip":
        config.vision_config.projection_dim = config.projection_dim
        kind, config = transformers.CLIPVisionModelWithProjection, config.vision_config
        read_result = _embedding
    elif config.model_type == "vit_mae":
        # Its own class hides patches at random. With none hidden, it is a plain ViT.
        kind, config = transformers.ViTModel, transformers.ViTConfig(**config.to_diff_dict())
    model, found = kind.from_pretrained(
        source, config=config, trust_remote_code=False, output_loading_info=True
    )
    if untrained := sorted(key for key in found["missing_keys"] if "pooler" not in key):
        raise ValueError(f"it has no weights for {untrained[0]}")
    # A hook, and no wrapper, leaves each layer its own path.
    model.register_forward_hook(_unpooled if found["missing_keys"] else read_result)
    model.num_classes = config.num_labels if classifies else 0
    model.class_names = [config.id2label[x] for x in range(model.num_classes)] or None
    model.preprocessing = preprocessing
    _check_takes_images(model.float().eval(), preprocessing.shape)
    return model


@torch.no_grad()
def _check_takes_images(model: nn.Module, shape: tuple[int, ...]) -> None:
    try:
        model(torch.zeros(1, *shape))
    except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(
            f"{type(model).__name__} does not run on an image shaped {list(shape)} alone: {error}"
        ) from error


def _logits(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output.logits


def _embedding(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    return output.image_embeds


def _pooled(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    pooled = getattr(output, "pooler_output", None)
    return _unpooled(model, inputs, output) if pooled is None else pooled.flatten(1)


def _unpooled(model: nn.Module, inputs: Any, output: Any) -> Tensor:
    """The class token if there is one, and else the mean of the tokens or of the feature map."""
    hidden = output.last_hidden_state
    if hidden.dim() == 4:
        return hidden.mean((2, 3))
    has_class_token = any("cls_token" in name for name, _ in model.named_parameters())
    return hidden[:, 0] if has_class_token else hidden.mean(1)
