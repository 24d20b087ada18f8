import hashlib
import logging
import pickle
from decimal import Decimal

import numpy as np
import pytest
import torch
from PIL import Image

from lapis_snn.datasets import folder, load_split
from lapis_snn.datasets.folder_layout import is_held_out


def write(root, *names, size=(4, 6), mode="L"):
    """Write flat images, each as bright as the number in its file name."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, int(path.stem)).convert(mode).save(path)


def contents(root, train, **options):
    split = load_split("folder", root, train=train, **options)
    return [(round(image.mean().item() * 255), split.classes[label]) for image, label in split]


def test_a_fifth_is_held_out_whatever_other_files_there_are(tmp_path):
    write(
        tmp_path,
        *(f"dog/{n}.png" for n in range(100)),
        *(f"cat/more/{n}.BMP" for n in range(100, 200)),
    )
    test, training = contents(tmp_path, False), contents(tmp_path, True)
    assert sorted(test + training) == sorted(contents(tmp_path, None))
    assert all(19 <= [name for _, name in test].count(x) <= 21 for x in ("cat", "dog"))
    for n in range(0, 100, 3):
        (tmp_path / f"dog/{n}.png").unlink()
    write(tmp_path, *(f"bird/{n}.png" for n in range(200, 220)))
    for path in tmp_path.glob("cat/more/*"):
        Image.open(path).save(path.with_suffix(".png"))
        path.unlink()
    left = {(n, name) for n, name in test if name == "cat" or n % 3}
    assert {x for x in contents(tmp_path, False) if x[1] != "bird"} == left


def test_the_held_out_names_never_change():
    """Worked out from the docstring's rule, with fractions of a turn."""
    angle = (3 - Decimal(5).sqrt()) / 2
    for stem, form in (("img_", "IMG_{:04}"), ("caf\xe9 2/.a", "Cafe\u0301 2/{}.a"), ("", "{}")):
        start = Decimal(int(hashlib.sha256(stem.encode()).hexdigest()[:16], 16)) / 2**64
        expected = [(start + n * angle) % 1 < Decimal("0.2") for n in range(200)]
        assert [is_held_out(form.format(n)) for n in range(200)] == expected
        assert all(1 <= sum(expected[n : n + 8]) <= 2 for n in range(192))


def test_a_copy_in_the_other_part_is_reported(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/cat/2.png", "test/cat/3.png", "test/cat/02.png")
    with pytest.warns(UserWarning, match=r"1 test images are copies.*02\.png is of .*/2\.png"):
        contents(tmp_path, False)


def test_a_class_that_falls_wholly_to_the_test_part_is_reported(tmp_path):
    held_out = next(n for n in range(9) if is_held_out(str(n)))
    write(tmp_path, f"cat/{held_out}.png", *(f"dog/{n}.png" for n in range(10, 20)))
    with pytest.warns(UserWarning, match="every image of 'cat' fell to the test part"):
        assert load_split("folder", tmp_path, train=True).classes == ["cat", "dog"]


@pytest.mark.parametrize("options", [{}, {"image_size": 4, "channels": 1}])
def test_one_message_names_every_bad_image(tmp_path, options):
    write(tmp_path, *(f"train/cat/{n}.png" for n in range(250)))
    for n in (7, 8, 200):
        (tmp_path / f"train/cat/{n}.png").write_text(f"<html>{n}</html>")
    with pytest.raises(ValueError, match=r"(?s)3 files.*/7\.png.*/8\.png.*/200\.png"):
        load_split("folder", tmp_path, train=None, **options)


@pytest.mark.parametrize("test", ["test", "Val", "validation"])
def test_a_test_folder_keeps_the_training_labels_when_it_lacks_a_class(tmp_path, test):
    write(tmp_path / "pets", "Train/cat/1.png", "Train/dog/2.png", f"{test}/dog/3.png")
    for root in (tmp_path, tmp_path / "pets"):
        assert contents(root, True) == [(1, "cat"), (2, "dog")]
        assert load_split("folder", root, train=False).labels.tolist() == [1]


def test_an_unlabelled_test_folder_is_passed_over(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/dog/2.png", "test/3.png", "valid/cat/4.png")
    with pytest.warns(UserWarning, match="ignored .*test,"):
        assert contents(tmp_path, False) == [(4, "cat")]


def test_a_loose_picture_beside_the_class_folders_is_no_sample(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/9.png", "test/cat/2.png", "extra/8.png")
    with pytest.warns(UserWarning, match=r"ignored .*extra, .*9\.png"):
        assert contents(tmp_path, True) == [(1, "cat")]


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, "bus/1.png", "train/2.png")
    assert contents(tmp_path, None) == [(1, "bus"), (2, "train")]


def write_pets(root):
    write(root, *(f"{name}/{n}.png" for name in ("cat", "dog") for n in range(1, 6)))


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("train", "eval"),
        ("training_set", "test_set"),
        ("TrainImages", "Test Images"),
        ("trainset", "holdout"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_parts_are_found_by_their_usual_names_and_logged(tmp_path, training, test, caplog):
    write_pets(tmp_path / training)
    write(tmp_path / test, "cat/7.png", "dog/8.png", "dog/9.png")
    with caplog.at_level(logging.INFO):
        assert len(contents(tmp_path, True)) == 10
    assert f"{tmp_path / test} for testing: 10 training and 3 test images" in caplog.text
    for root in (tmp_path, tmp_path / test.split("/")[0]):
        assert contents(root, False) == [(7, "cat"), (8, "dog"), (9, "dog")]


def test_a_stray_picture_hides_no_part(tmp_path):
    write_pets(tmp_path / "pets/train")
    write(tmp_path, "pets/test/cat/7.png", "pets/test/0.jpg", "pets/train/0.jpg", "pets/0.jpg")
    with pytest.warns(UserWarning, match=r"test/0\.jpg"):
        assert contents(tmp_path, False) == [(7, "cat")]


def test_a_test_folder_is_all_for_testing_and_never_for_training(tmp_path, monkeypatch):
    write_pets(tmp_path / "test")
    monkeypatch.chdir(tmp_path / "test")
    assert len(contents(".", False)) == 10
    with pytest.raises(ValueError, match=r"nothing to train on.*--layout classes"):
        contents(".", True)
    assert len(contents(".", True, layout="classes")) == 8


def test_any_folder_can_be_declared_a_test_part(tmp_path):
    write_pets(tmp_path)
    assert [len(contents(tmp_path, False, layout=x)) for x in ("auto", "test")] == [2, 10]


@pytest.mark.parametrize(
    "folders",
    [
        "bus car train/diesel train/steam",
        "cat dog test/cat test/dog",
        "cat dog test",
        "lernen/cat lernen/dog pruefen/cat pruefen/dog",
        "cat/test cat/train dog/test dog/train",
        "train1/cat train2/dog",
    ],
)
def test_a_folder_with_two_readings_is_refused_until_it_is_told(tmp_path, folders):
    write(tmp_path, *(f"{name}/1.png" for name in folders.split()))
    with pytest.raises(ValueError, match="--layout classes"):
        contents(tmp_path, None)
    found = contents(tmp_path, None, layout="classes")
    assert sorted(name for _, name in found) == [x.split("/")[0] for x in folders.split()]


@pytest.mark.parametrize("names", ["invalid valid", "bus test_tube train_station/platform"])
def test_a_class_that_sounds_like_a_part_is_a_class(tmp_path, names):
    write(tmp_path, *(f"{name}/1.png" for name in names.split()))
    assert [name for _, name in contents(tmp_path, None)] == [
        x.split("/")[0] for x in names.split()
    ]


def test_a_link_that_goes_round_is_refused(tmp_path):
    write_pets(tmp_path)
    (tmp_path / "cat/all").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="links to a folder that holds it"):
        contents(tmp_path, True)


def test_the_default_size_is_that_of_the_upright_images(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a/1.jpg", "b/1.tif", "c/1.png"):
        (tmp_path / name).parent.mkdir()
        Image.new("L", (12, 8)).save(tmp_path / name, exif=exif)
    assert load_split("folder", tmp_path, train=True).shape == (1, 12, 8)


def test_a_dark_image_stays_darker_than_the_others_of_its_set(tmp_path):
    for name, value in (("dark", 160), ("light", 4095)):
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(tmp_path / name / "1.png")
    with pytest.warns(UserWarning, match="12-bit"):
        assert contents(tmp_path, True) == [(10, "dark"), (255, "light")]


def test_numbered_classes_are_ordered_by_value(tmp_path):
    write(tmp_path, "10/1.png", "2/1.png", "1/1.png")
    assert load_split("folder", tmp_path, train=None).classes == ["1", "2", "10"]


def test_stray_files_are_ignored(tmp_path):
    write(tmp_path, "a/1.png", "b/2.png", "__MACOSX/a/3.png", "a/.ipynb_checkpoints/4.png")
    for stray in (".DS_Store", "a/._1.png", "a/Thumbs.db", "notes.txt"):
        (tmp_path / stray).write_bytes(b"stray")
    with pytest.warns(UserWarning, match=r"ignored [^,]*notes\.txt, as"):
        assert contents(tmp_path, None) == [(1, "a"), (2, "b")]


def test_the_shape_follows_the_images_unless_it_is_given(tmp_path):
    write(tmp_path, "a/1.png", "b/2.png")
    assert load_split("folder", tmp_path, train=True).shape == (1, 6, 4)
    write(tmp_path, "c/1.png", "d/1.png", "e/1.png", size=(400, 300), mode="RGB")
    assert load_split("folder", tmp_path, train=True).shape == (3, 224, 224)
    given = load_split("folder", tmp_path, train=True, image_size=(5, 7), channels=1)
    assert given.shape == given[4][0].shape == (1, 5, 7)


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        ([], FileNotFoundError, r"(?s)no class folders.*ROOT/<class>"),
        (["1.png"], FileNotFoundError, "no class folders"),
        (["train/1.png", "test/2.png"], FileNotFoundError, "no class folders in .*train"),
        (["train/cat/1.png", "test/Cat/2.png"], ValueError, "'Cat', which has no training images"),
        (["a/1.png", "b/2.png"], ValueError, "none of the 2 in .* is; add images"),
    ],
)
def test_a_folder_that_is_no_labelled_set_is_refused(tmp_path, names, error, message):
    write(tmp_path, *names)
    with pytest.raises(error, match=message):
        load_split("folder", tmp_path, train=False)


def test_an_empty_class_or_a_broken_image_is_named_at_once(tmp_path):
    write(tmp_path, "a/1.png")
    (tmp_path / "b").mkdir()
    with pytest.raises(FileNotFoundError, match="b holds no images"):
        load_split("folder", tmp_path, train=True)
    (tmp_path / "b/broken.jpg").write_text("<html>Not found</html>")
    with pytest.raises(ValueError, match=r"broken\.jpg"):
        load_split("folder", tmp_path, train=True, image_size=4, channels=1)


def test_real_photographs_are_the_same_whether_kept_in_memory_or_not(data_root, monkeypatch):
    kept = load_split("folder", data_root / "imagenet", train=None, image_size=32)
    monkeypatch.setattr(folder, "IN_MEMORY_BYTES", 0)
    lazy = load_split("folder", data_root / "imagenet", train=None, image_size=32)
    lazy = pickle.loads(pickle.dumps(lazy))
    assert isinstance(lazy, folder.ImageFiles)
    assert (len(kept), kept.shape) == (300, (3, 32, 32))
    assert all(torch.equal(kept[i][0], lazy[i][0]) for i in range(0, 300, 30))
