"""Which of a model's classes a folder's name stands for."""

import re
from collections import defaultdict

from lapis_snn.common.extras import require

_WORDNET_ID = re.compile(r"n\d{8}")
_IMAGENET_CLASSES = 1000
_BACKGROUNDS = ("background", "dummy")


def find_labels(folders: list[str], names: list[str]) -> list[int | None]:
    """Each folder's label, by the class's name, one of its synonyms, its index or its WordNet id.

    >>> find_labels(["Tinca_tinca", "1", "eel"], ["tench, Tinca tinca", "goldfish"])
    [0, 1, None]
    """
    labels: dict[str, set[int]] = defaultdict(set)
    for label, name in enumerate(names):
        for synonym in (name, *name.split(",")):
            labels[_plain(synonym)].add(label)
    # TensorFlow's ImageNet models, such as MobileNet, put a background class first.
    first = int(len(names) == _IMAGENET_CLASSES + 1 and _plain(names[0]) in _BACKGROUNDS)
    if len(names) - first == _IMAGENET_CLASSES and any(map(_WORDNET_ID.match, folders)):
        wordnet_ids = require("timm.data", "timm").ImageNetInfo().label_names()
        for label, wordnet_id in enumerate(wordnet_ids, first):
            labels[wordnet_id].add(label)
    # Folders are numbered as in ImageNet, unless one shows that they count the background.
    numbers = {int(folder) for folder in folders if folder.isdecimal()}
    shift = 0 if _IMAGENET_CLASSES in numbers else first
    numbered = any(name.isdecimal() for name in names)

    def label_of(folder: str) -> int | None:
        if names.count(folder) == 1:
            return names.index(folder)
        if folder.isdecimal() and not numbered:
            return int(folder) + shift if int(folder) + shift < len(names) else None
        found = labels[match[0] if (match := _WORDNET_ID.match(folder)) else _plain(folder)]
        if len(found) > 1:
            raise ValueError(
                f"{folder!r} names the model's classes {sorted(found)} alike; "
                "rename the folder to the index of the one that it holds"
            )
        return next(iter(found), None)

    return [label_of(folder) for folder in folders]


def _plain(name: str) -> str:
    return name.replace("_", " ").strip().casefold()
