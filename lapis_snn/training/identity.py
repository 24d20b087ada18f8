"""What makes two runs the same run, so that one may continue the other."""

import dataclasses
import json
import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn

from lapis_snn.datasets import Split
from lapis_snn.nn import LapisAttention
from lapis_snn.storage.container import to_json
from lapis_snn.training.recipes import Recipe

# A run that was out of memory is resumed with these changed.
_ONLY_FOR_MEMORY = ("micro_batch_size", "activation_checkpointing")
# What a layer computes by, and its tensors' shapes do not show.
_OF_LAYERS = (
    *("window", "weight_bits", "normalize", "heads", "signed", "shape"),
    *("kernel_size", "stride", "padding", "dilation", "groups"),
)


def settings_of(
    model: nn.Module, split: Split, recipe: Recipe, seed: int, amp: bool, origin: str | None
) -> dict[str, Any]:
    """In JSON's types. Saved files hold these keys, so a key's meaning may never change."""
    settings = {k: x for k, x in dataclasses.asdict(recipe).items() if k not in _ONLY_FOR_MEMORY}
    settings |= {
        "seed": int(seed),
        "amp": amp,
        "origin": origin,
        "classes": [str(name) for name in split.classes],
        "the test part's draw": split.drawn,
        "samples": len(split),
        "sample shape": split.shape,
        "labels' checksum": zlib.crc32(split.labels.contiguous().numpy().data),
        "samples' checksum": zlib.crc32(json.dumps(split._fingerprint()).encode()),
        "layers": {name: _outline(layer) for name, layer in model.named_modules()},
    }
    return json.loads(to_json(settings))


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """In words, or empty. What an earlier version did not record cannot differ."""
    found = []
    for key, was in before.items():
        if was == now.get(key):
            continue
        if key == "layers":
            name = next(x for x in was | now[key] if was.get(x) != now[key].get(x))
            found.append(f"{name or 'the model'} was {was.get(name, 'absent')}")
        elif key == "classes":
            found.append(f"the classes were {', '.join(was[:5])}{' ...' * (len(was) > 5)}")
        elif key.endswith("' checksum"):
            found.append("the " + key.replace("' checksum", " were others"))
        else:
            found.append(f"{key} was {was}")
    if found and drew_by_position(before) and now["the test part's draw"] == "name":
        found.append('a folder with no test part had layout="every-fifth"')
    return ", ".join(found)


def drew_by_position(settings: Mapping[str, Any]) -> bool:
    """Earlier releases did, and had no need to record it."""
    return settings.get("the test part's draw", "position") == "position"


def _outline(layer: nn.Module) -> str:
    values = {key: getattr(layer, key, None) for key in _OF_LAYERS}
    # Saved runs say "signed=False" of a LapisAttention, but of no other layer.
    if not (values["signed"] or isinstance(layer, LapisAttention)):
        del values["signed"]
    plain = [f"{key}={x}" for key, x in values.items() if isinstance(x, int | str | tuple)]
    return f"{type(layer).__name__}({', '.join(plain)})"
