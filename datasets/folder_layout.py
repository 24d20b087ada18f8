"""Which files of a folder are for training and which for testing, and what their classes are."""

import os
import re
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lapis_snn.datasets.digests import text_digest
from lapis_snn.datasets.listing import files, subfolder, subfolders
from lapis_snn.datasets.split import Drawn, held_out_fifth

# HEIC is listed although Pillow needs a plugin for it: an error is better than lost photographs.
SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
LAYOUTS = ("auto", "classes", "test", "every-fifth")

# Where several could be the test part, the earlier role wins.
_ROLES = {
    "train": "train|training",
    "test": "test|tests|testing",
    "eval": "eval|evaluation|holdout|heldout",
    "val": "val|valid|validate|validation|dev",
}
_FILLER = "(?:set|data|dataset|images|imgs|split)"
_EXAMPLES = "\n  ROOT/<class>/*{0}\n  ROOT/train/<class>/*{0} with ROOT/test/<class>/*{0}"
_IF_CLASSES = 'if the subfolders are the classes, pass layout="classes" (--layout classes)'
_LAST_NUMBER = re.compile(r"[0-9]+(?=[^0-9]*$)")
# Of a full turn of 2^64.
_GOLDEN_ANGLE = 0x61C8864680B583EB

Sample = tuple[Path, str]


@dataclass(frozen=True)
class Kind:
    """What a sample is called, the usual ending of its file, and every ending."""

    noun: str
    example: str
    suffixes: tuple[str, ...]

    def has(self, path: Path) -> bool:
        return path.name.lower().endswith(self.suffixes)

    def count(self, folder: Path) -> int:
        return sum(map(self.has, files_below(folder)))

    def has_classes(self, folder: Path) -> bool:
        return any(map(self.count, subfolders(folder)))


IMAGES = Kind("image", ".png", SUFFIXES)


@dataclass
class Parts:
    """A folder as it was understood.

    Attributes:
        account: The layout in words.
        drawn: As of a `Split`.
        drawn_from: Every sample in order, if the folder has no test part of its own.
        ignored: Files and whole folders that are in neither part.
    """

    kind: Kind
    training: list[Sample] = field(default_factory=list)
    test: list[Sample] = field(default_factory=list)
    account: str = ""
    drawn: Drawn = None
    drawn_from: list[Sample] = field(default_factory=list)
    ignored: list[Path] = field(default_factory=list)


class _Role(NamedTuple):
    """``pets_test_set`` is the part ``test`` of ``pets``."""

    part: str
    of: str


def find_parts(root: Path, layout: str, kind: Kind) -> Parts:
    """Read the layout from the folders' names, and refuse one that has two readings."""
    parts = Parts(kind)
    folder = _unwrapped(root, parts)
    roles = {inner: role for inner in subfolders(folder) if (role := _part_role(inner))}
    training = [inner for inner, role in roles.items() if role.part == "train"]
    drawn: Drawn = "position" if layout == "every-fifth" else "name"
    if layout in ("auto", "every-fifth") and any(map(kind.has_classes, training)):
        _read_named_parts(folder, roles, parts, drawn)
    elif layout == "test" or (layout == "auto" and _is_test_folder(folder, root)):
        parts.test = _samples(folder, parts)
        parts.account = f"all of {folder} is for testing"
    else:
        if layout == "auto":
            _check_are_classes(folder, roles, kind)
        _hold_out(folder, parts, drawn)
    return parts


def _read_named_parts(folder: Path, roles: dict[Path, _Role], parts: Parts, drawn: Drawn) -> None:
    training, *more = (inner for inner, role in roles.items() if role.part == "train")
    if more:
        raise ValueError(
            f"both {training} and {more[0]} look like the training part; name one of them as "
            f"the root (--root), or {_IF_CLASSES}"
        )
    # Competitions ship their test images without labels.
    labelled = [inner for inner in roles if inner != training and parts.kind.has_classes(inner)]
    test = min(labelled, key=lambda x: list(_ROLES).index(roles[x].part), default=None)
    others = [inner for inner in subfolders(folder) if inner not in (training, test)]
    unknown = [inner for inner in others if inner not in roles and parts.kind.count(inner)]
    if unknown and not test:
        raise ValueError(
            f"{training} may be the training part, or a class like {unknown[0].name}; if it is "
            f"the part, name it as the root (--root), or call the test part test; {_IF_CLASSES}"
        )
    parts.ignored += others + _all_files(folder)
    training = _unwrapped(training, parts)
    if not test:
        _hold_out(training, parts, drawn)
        return
    parts.training = _samples(training, parts)
    if not {name for _, name in parts.training} & {x.name for x in subfolders(test)}:
        test = _unwrapped(test, parts)
    parts.test = _samples(test, parts)
    parts.account = f"{training} is for training and {test} for testing"


def _hold_out(folder: Path, parts: Parts, drawn: Drawn) -> None:
    samples = _samples(folder, parts)
    if drawn == "position":
        held_out = list(held_out_fifth(np.array([name for _, name in samples])))
    else:
        names = (path.relative_to(folder / name).with_suffix("") for path, name in samples)
        held_out = [is_held_out(name.as_posix()) for name in names]
    for sample, held in zip(samples, held_out, strict=True):
        (parts.test if held else parts.training).append(sample)
    parts.drawn, parts.drawn_from = drawn, samples
    share = "about a fifth" if drawn == "name" else "every fifth file of each class"
    parts.account = f"{share} of {folder} is for testing"


def is_held_out(name: str) -> bool:
    """Whether a file is for testing, by its name alone, so that no other file can move it.

    The name's digest is a point on a circle, of which one fifth is for testing. The last number
    in the name turns that point by as many golden angles. So numbered files are spread evenly:
    of any eight in a row, one or two are held out.
    """
    plain = unicodedata.normalize("NFC", name).casefold()
    number = (_LAST_NUMBER.findall(plain) or [0])[0]
    point = text_digest(_LAST_NUMBER.sub("", plain)) + int(number) * _GOLDEN_ANGLE
    return point % 2**64 < 2**64 // 5


def _check_are_classes(folder: Path, roles: dict[Path, _Role], kind: Kind) -> None:
    """``train`` may be a class beside ``bus``, and ``valid`` beside ``invalid``."""
    inner = subfolders(folder)
    if roles and len(roles) == len(inner) and not any(map(kind.has_classes, inner)):
        raise _no_classes(inner[-1], kind)
    suspects = [x for x, role in roles.items() if role.part != "train"]
    if suspects and not subfolder(folder, f"in{suspects[0].name}"):
        raise ValueError(
            f"{suspects[0]} looks like a test part, but there is no training part with class "
            f"folders beside it; name one part as the root (--root), or {_IF_CLASSES}"
        )
    if len(inner) > 1 and all(map(subfolders, inner)):
        shared = set.intersection(*({y.name for y in subfolders(x)} for x in inner))
        if len(shared) > 1:
            raise ValueError(
                f"{inner[0]} and {inner[1].name} both hold {' and '.join(sorted(shared)[:2])}, so "
                "they may be parts of the set and not classes; call the parts train and test, or "
                f"{_IF_CLASSES}"
            )


def _role(name: str) -> _Role | None:
    words = re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    for part, names in _ROLES.items():
        rest = [word for word in words if not re.fullmatch(f"(?:{names}){_FILLER}?", word)]
        if rest != words:
            return _Role(part, " ".join(word for word in rest if not re.fullmatch(_FILLER, word)))
    return None


def _part_role(folder: Path) -> _Role | None:
    """``train_station`` is a class, but ``pets_train`` is a part if ``pets_test`` lies by it."""
    role = _role(folder.name)
    if role is None or not role.of:
        return role
    beside = subfolders(folder.parent) if os.access(folder.parent, os.R_OK) else []
    roles = (_role(other.name) for other in beside)
    paired = any(x and x.of == role.of and (x.part, role.part).count("train") == 1 for x in roles)
    return role if paired else None


def _is_test_folder(folder: Path, root: Path) -> bool:
    """By its own name, or that of a wrapper below the root. The root may be given as ``.``."""
    chain = [folder, *(x for x in folder.parents if x.is_relative_to(root))]
    roles = (_part_role(Path(os.path.abspath(x))) for x in chain)  # noqa: PTH100
    role = next(filter(None, roles), None)
    return role is not None and role.part != "train"


def _unwrapped(folder: Path, parts: Parts) -> Path:
    """Step down from a parent that holds nothing but the set, as unpacking an archive leaves."""
    inner = subfolders(folder)
    if len(inner) != 1 or not subfolders(inner[0]):
        return folder
    loose = len(files(inner[0], parts.kind.suffixes))
    if loose and parts.kind.count(inner[0]) <= 2 * loose:
        return folder
    parts.ignored += _all_files(folder)
    return _unwrapped(inner[0], parts)


def _samples(folder: Path, parts: Parts) -> list[Sample]:
    if not subfolders(folder):
        raise _no_classes(folder, parts.kind)
    parts.ignored += _all_files(folder)
    samples = []
    for inner in subfolders(folder):
        found = files_below(inner)
        kept = [(path, inner.name) for path in found if parts.kind.has(path)]
        if not kept:
            raise FileNotFoundError(
                f"the class folder {inner} holds no {parts.kind.noun}s "
                f"({', '.join(parts.kind.suffixes)}); fill it or remove it"
            )
        samples += kept
        parts.ignored += [path for path in found if not parts.kind.has(path)]
    return samples


def _no_classes(folder: Path, kind: Kind) -> FileNotFoundError:
    return FileNotFoundError(
        f"found no class folders in {folder}; put each class's {kind.noun}s in a subfolder:"
        + _EXAMPLES.format(kind.example)
    )


def _all_files(folder: Path) -> list[Path]:
    return files(folder, [""])


def files_below(folder: Path) -> list[Path]:
    if folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"{folder} links to a folder that holds it; remove the link")
    return _all_files(folder) + [x for inner in subfolders(folder) for x in files_below(inner)]
