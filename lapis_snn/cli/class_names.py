"""Which of a model's classes a folder's name stands for."""

import re
from collections import defaultdict

from lapis_snn.common.extras import require

_WORDNET_ID = re.compile(r"n\d{8}")


def find_labels(folders: list[str], names: list[str]) -> list[int | None]:
    """Each folder's label, by the class's name, one of its synonyms, its index or its WordNet id.

    >>> find_labels(["Tinca_tinca", "1", "eel"], ["tench, Tinca tinca", "goldfish"])
    [0, 1, None]
    """
    labels: dict[str, set[int]] = defaultdict(set)
    for label, name in enumerate(names):
        for synonym in (name, *name.split(",")):
            labels[_plain(synonym)].add(label)
    if len(names) == 1000 and any(_WORDNET_ID.match(folder) for folder in folders):
        for label, wordnet_id in enumerate(
            require("timm.data", "timm").ImageNetInfo().label_names()
        ):
            labels[wordnet_id].add(label)
    numbered = any(name.isdecimal() for name in names)

    def label_of(folder: str) -> int | None:
        if names.count(folder) == 1:
            return names.index(folder)
        if folder.isdecimal() and not numbered:
            return int(folder) if int(folder) < len(names) else None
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
