"""Files with a changed header, and files whose author forged the checksum."""

import copy
import functools
import json
import random
import zlib

import pytest
import torch

from lapis_snn import load, save
from tests.core.test_released_files import FORMATS, X, logits_when_written

SMALL_FILES = [
    "lapis_vit",
    "tokens_quantized",
    "image_quantized",
    "tokens_integer",
    "image_spiking",
]
SAME_SIZE = [
    ["F32", "I32", "U32"],
    ["I64", "F64", "U64", "C64"],
    ["I16", "F16", "BF16", "U16"],
    ["I8", "U8", "BOOL", "F8_E4M3"],
]
DTYPES = {"F32": "float32", "I64": "int64", "I32": "int32", "I16": "int16"}
DTYPES |= {"I8": "int8", "U8": "uint8", "F64": "float64", "BOOL": "bool"}
ODD_VALUES = [None, True, -1, 0, 3, 10**7, 10**30, 0.5, "", "x", [], [[]], [10**9, 10**9], {}]


class File:
    """A safetensors file as its parts, by the manual's account of the formats."""

    def __init__(self, name, version, folder):
        self.path = folder / "changed"
        source = FORMATS / "1" / f"{name}.safetensors"
        if version > 1:
            save(load(source), self.path)
        self.content = (self.path if version > 1 else source).read_bytes()
        self.end = 8 + int.from_bytes(self.content[:8], "little")
        self.tensors = json.loads(self.content[8 : self.end])
        self.metadata, self.version = self.tensors.pop("__metadata__"), version
        self.description = json.loads(self.metadata["description"])
        # safetensors orders the keys anew in each process, which would move every seeded change.
        self.content = self.written().read_bytes()

    def written(self, tensors=None, **metadata):
        header = (tensors or self.tensors) | {"__metadata__": self.metadata | metadata}
        text = json.dumps(header, sort_keys=True).encode()
        text += b" " * (-len(text) % 8)
        data = self.content[8 + int.from_bytes(self.content[:8], "little") :]
        self.path.write_bytes(len(text).to_bytes(8, "little") + text + data)
        return self.path

    def forged(self, description):
        text = description if isinstance(description, str) else json.dumps(description)
        total = zlib.crc32(text.encode())
        data = self.content[8 + int.from_bytes(self.content[:8], "little") :]
        for name, entry in sorted(self.tensors.items()):
            if self.version > 1:
                about = [name, DTYPES[entry["dtype"]], entry["shape"]]
                total = zlib.crc32(json.dumps(about).encode(), total)
            total = zlib.crc32(data[slice(*entry["data_offsets"])], total)
        return self.written(description=text, checksum=f"{total:08x}")


@pytest.fixture(params=[1, 3], ids=["format 1", "format 3"])
def opened(request, tmp_path):
    return functools.partial(File, version=request.param, folder=tmp_path)


def load_or_refuse(path):
    try:
        return load(path)
    except ValueError as error:
        assert str(path) in str(error)
        return None


def places(tree):
    """Every (container, key) of a JSON value."""
    for key in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], dict | list):
            yield from places(tree[key])


def test_the_checksum_is_the_one_that_the_manual_describes(opened):
    file = opened("tokens_integer")
    found = load(file.forged(file.description | {"class_names": list("abcd")}))
    assert found.class_names == list("abcd")


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_tensor_of_another_type_is_refused(opened, name):
    file, chance = opened(name), random.Random(0)
    for key in chance.sample(sorted(file.tensors), 12):
        entry = file.tensors[key]
        (group,) = (x for x in SAME_SIZE if entry["dtype"] in x)
        other = chance.choice([x for x in group if x != entry["dtype"]])
        assert not load_or_refuse(file.written(file.tensors | {key: entry | {"dtype": other}}))


@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_changed_header_is_refused_or_changes_nothing(opened, name):
    file, chance, expected = opened(name), random.Random(0), logits_when_written(f"1/{name}")
    for turn in range(48):
        tensors = copy.deepcopy(file.tensors)
        key = chance.choice(sorted(tensors))
        if turn % 4 == 0:
            chance.shuffle(tensors[key]["shape"])
            file.written(tensors)
        elif turn % 4 == 1:
            tensors[key[:-1] + chance.choice("abz_")] = tensors.pop(key)
            file.written(tensors)
        else:
            content = bytearray(file.content)
            content[chance.randrange(file.end)] ^= 1 << chance.randrange(8)
            file.path.write_bytes(content)
        if (model := load_or_refuse(file.path)) is not None:
            torch.testing.assert_close(model(X), expected)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("name", SMALL_FILES)
def test_a_changed_description_is_refused_and_a_forged_one_raises_nothing_else(opened, name):
    file, chance = opened(name), random.Random(0)
    for _ in range(30):
        description = copy.deepcopy(file.description)
        parent, key = chance.choice(list(places(description)))
        parent[key] = chance.choice([x for x in ODD_VALUES if x != parent[key]])
        with pytest.raises(ValueError, match="checksum"):
            load(file.written(description=json.dumps(description)))
        load_or_refuse(file.forged(description))


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"blocks": 10**7}, "larger network than its tensors"),
        ({"stage_depth": 10**7, "halvings": 2}, "larger network than its tensors"),
        ({"hidden": 10**11}, "larger network than its tensors"),
        ({"image_size": [40_000, 40_000]}, "larger network than its tensors"),
        ({"image_size": [10**9, 10**9], "halvings": 30}, "image_size of more than"),
        ({"halvings": 10**18}, "halvings"),
        ({"window": 10**9}, "outside 1..255"),
    ],
)
def test_a_network_that_the_file_cannot_fill_is_not_built(opened, claim, message):
    file = opened("lapis_vit")
    file.description["architecture"] |= claim
    with pytest.raises(ValueError, match=message):
        load(file.forged(file.description))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokens_integer", {"nodes": []}, "1 to 50,000 nodes"),
        ("tokens_integer", {"nodes": [{}] * 50_001}, "1 to 50,000 nodes"),
        ("tokens_quantized", {"layers": []}, "1 to 50,000 layers"),
        *((x, {"class_names": ["a"]}, "1 class names for 4 logits") for x in SMALL_FILES),
        ("lapis_vit", {"class_names": "abcd"}, "no list of texts"),
        ("lapis_vit", {"padding": "x" * 2**24}, "more than 16 MiB"),
        ("lapis_vit", "[" * 100_000, "32 deep"),
        ("lapis_vit", '{"a":' * 40 + "1" + "}" * 40, "32 deep"),
        ("lapis_vit", "[]", "no JSON object"),
    ],
    ids=lambda x: x[:30] if isinstance(x, str) else "",
)
def test_a_description_past_a_limit_is_refused(opened, name, change, message):
    file = opened(name)
    with pytest.raises(ValueError, match=message):
        load(file.forged(change if isinstance(change, str) else file.description | change))


def test_what_could_not_be_opened_again_is_not_saved(tmp_path):
    model = load(FORMATS / "1" / "lapis_vit.safetensors")
    model.class_names = ["x" * 2**22] * 4
    with pytest.raises(ValueError, match=r"could not be opened again.*16 MiB"):
        save(model, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []
