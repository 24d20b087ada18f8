import pickle
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lapis_snn import datasets
from lapis_snn.datasets import RandomFlip, ToFrames, load_split, read_events
from tests.datasets.writers import (
    CIFAR_CLASSES,
    FIELDS,
    LAYOUTS,
    aedat3,
    assert_same_events,
    cifar_events,
    created,
    dat,
    gesture_trials,
    random_events,
    write_cifar,
    write_gesture,
)
from tests.support import need

tonic = need("tonic")
DVSGesture, CIFAR10DVS = datasets.DVSGesture, datasets.CIFAR10DVS
each_layout = pytest.mark.parametrize("layout", LAYOUTS)


def litter(root):
    for folder in [path for path in root.rglob("*") if path.is_dir()]:
        for name in (".DS_Store", "._0.npy", "._a_0.npz", ".ipynb_checkpoints/0.npy", "notes.txt"):
            created(folder / name).write_bytes(b"stray")


@each_layout
def test_each_layout_gives_the_same_gestures_in_the_same_order(tmp_path, layout):
    write_gesture(tmp_path, layout, trials := gesture_trials())
    (own_folder,) = tmp_path.iterdir()
    litter(tmp_path)
    parts = {True: ["user02_fluorescent_led", "user10_led"], False: ["user24_lab"]}
    for root in (tmp_path, own_folder):
        for train, names in parts.items():
            ours = DVSGesture(root, train)
            expected = [(trials[name][0], *row) for name in names for row in trials[name][1]]
            for (got, label), (events, number, start, stop) in zip(ours, expected, strict=True):
                inside = (start <= events["t"]) & (events["t"] < stop)
                assert_same_events(got, events[inside], from_zero=True)
                assert label == number - 1


def test_spikingjellys_own_conversion_of_real_labels_gives_the_same_samples(data_root, tmp_path):
    theirs = need("spikingjelly.datasets.dvs128_gesture").DVS128Gesture
    trials = gesture_trials(["user02_led", "user24_led"])
    trials["user02_led"] = random_events(9000, span=150 * 10**6), []
    write_gesture(tmp_path / "published", "published", trials)
    shutil.copy(data_root / "dvs-gesture/user02_led_labels.csv", tmp_path / "published/DvsGesture")
    (converted := tmp_path / "DVS128Gesture/events_np").mkdir(parents=True)
    theirs.create_raw_from_extracted(tmp_path / "published", converted)
    published, from_spikingjelly = DVSGesture(tmp_path / "published"), DVSGesture(tmp_path)
    assert published.targets == from_spikingjelly.targets == [0, 1, 2, 3, 4, 5, 6, 7, 7, 8, 9, 10]
    for (ours, _), (expected, _) in zip(published, from_spikingjelly, strict=True):
        assert_same_events(ours, expected)


def test_an_event_at_a_gestures_start_is_inside_and_one_at_its_end_is_not(tmp_path):
    events = random_events(4)
    events["t"] = 9, 10, 19, 20
    write_gesture(tmp_path, "published", {"user01_led": (events, [(1, 10, 20)])})
    assert_same_events(DVSGesture(tmp_path)[0][0], events[1:3], from_zero=True)


@pytest.mark.parametrize("text", ["", "\ufeff\r\n", "Trials\n"])
@pytest.mark.parametrize(("empty", "train"), [("test", True), ("train", False)])
def test_an_empty_trial_list_stops_only_its_own_part(tmp_path, empty, train, text):
    write_gesture(tmp_path, "published", gesture_trials(["user01_a", "user24_a"]))
    (tmp_path / f"DvsGesture/trials_to_{empty}.txt").write_text(text, "utf-8")
    assert len(DVSGesture(tmp_path, train)) == 11
    with pytest.raises(ValueError, match="lists no trials"):
        DVSGesture(tmp_path, not train)


def test_real_ncars_is_a_tonic_dataset(data_root, tmp_path):
    wizard = need("expelliarmus").Wizard("dat")
    for train, part in ((True, "n-cars_train"), (False, "n-cars_test")):
        cars, paths = datasets.NCars(data_root, train), sorted(data_root.glob(f"NCARS/{part}/*/*"))
        assert isinstance(cars, tonic.Dataset)
        assert [cars.classes[label] for label in cars.targets] == [x.parent.name for x in paths]
        assert_same_events(cars[len(cars) - 1][0], wizard.read(paths[-1]), from_zero=True)
    with pytest.raises(FileNotFoundError, match="ask for it at https"):
        datasets.NCars(tmp_path, download=True)


def test_an_ncars_box_is_stretched_and_its_counts_stop_at_the_window(tmp_path):
    corners = np.array([(0, 0, 0, 0), *[(19, 9, 5, 1)] * 30], FIELDS)
    for name in ("background", "cars"):
        created(tmp_path / f"n-cars_train/{name}/obj_1_td.dat").write_bytes(dat(corners))
    sample, _ = load_split("ncars", tmp_path, train=True, image_size=(100, 120), frames=1)[0]
    assert sample.nonzero().tolist() == [[0, 0, 0], [1, 90, 114]]
    assert sample[sample > 0].tolist() == [1, 15]


@pytest.mark.parametrize(("name", "inner"), [("dvs-gesture", "train/10"), ("cifar10-dvs", "cat")])
def test_spikingjellys_frames_stand_in_for_recordings(tmp_path, name, inner):
    integrate = need("spikingjelly.datasets.utils").integrate_events_by_fixed_frames_number
    events = random_events(400)
    stem = "user01_led" if name == "dvs-gesture" else "cifar10_cat"
    fields = {field: events[field] for field in "txyp"}
    frames = integrate(fields, "number", 4, 128, 128)
    for number in range(2):
        np.savez(created(tmp_path / f"a/events_np/{inner}/{stem}_{number}.npz"), **fields)
        path = tmp_path / f"b/frames_number_4_split_by_number/{inner}/{stem}_{number}.npz"
        np.savez(created(path), frames=frames)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* lacks the classes")
        for options in ({"frames": 4}, {"frames": 2, "image_size": (50, 30)}):
            expected, ours = (load_split(name, tmp_path / x, train=True, **options) for x in "ab")
            assert ours.labels.tolist() == expected.labels.tolist()
            assert torch.equal(ours[0][0], expected[0][0])
        with pytest.raises(ValueError, match="4 frames cannot be summed into 3"):
            load_split(name, tmp_path / "b", train=True, frames=3)[0]
        with pytest.raises(ValueError, match="lost the times"):
            load_split(name, tmp_path / "b", train=True, encoding="first-spike")


def test_trial_lists_decide_the_split_and_the_subjects_do_without_them(tmp_path):
    write_gesture(tmp_path, "published", gesture_trials(["user01_a", "user23_a", "user24_a"]))
    train, test = (tmp_path / f"DvsGesture/trials_to_{part}.txt" for part in ("train", "test"))
    train.write_text("USER01_A.AEDAT\nuser01_a.aedat")
    test.write_text("user24_a.aedat\nuser23_a.aedat")
    assert (len(DVSGesture(tmp_path)), len(DVSGesture(tmp_path, train=False))) == (11, 22)
    train.unlink()
    with pytest.raises(ValueError, match="user23_a both for training and for testing"):
        DVSGesture(tmp_path)
    test.unlink()
    assert (len(DVSGesture(tmp_path)), len(DVSGesture(tmp_path, train=False))) == (22, 11)


def test_a_trial_in_both_folders_is_refused(tmp_path):
    write_gesture(tmp_path, "tonic", gesture_trials())
    folder = tmp_path / "DVSGesture"
    shutil.copytree(folder / "ibmGestureTest/user24_lab", folder / "ibmGestureTrain/user24_lab")
    with pytest.raises(ValueError, match="user24_lab both"):
        DVSGesture(tmp_path, train=False)


def test_classes_name_each_label_and_a_mirror_swaps_sides_and_directions():
    assert DVSGesture.classes == tonic.datasets.DVSGesture.classes
    assert {
        name: i for i, name in enumerate(CIFAR10DVS.classes)
    } == tonic.datasets.CIFAR10DVS.classes
    swap = {"Left": "Right", "Right": "Left", "cw": "ccw", "ccw": "cw"}
    flip = RandomFlip(1, DVSGesture.mirrored_labels)
    for label, name in enumerate(DVSGesture.classes):
        mirrored = DVSGesture.classes[flip(np.zeros((1, 1)), label)[1]]
        assert mirrored.split() == [swap.get(word, word) for word in name.split()]


@each_layout
def test_each_layout_gives_the_same_cifar_recordings_split_by_number(tmp_path, layout):
    write_cifar(tmp_path, layout, numbers=[0, 2, 10, 99, 100, 899, 900, 999])
    litter(tmp_path)
    for split, train, numbers in [
        ("transformer", True, [0, 2, 10, 99, 100, 899]),
        ("transformer", False, [900, 999]),
        ("tebn", True, [100, 899, 900, 999]),
        ("tebn", False, [0, 2, 10, 99]),
    ]:
        expected = [(label, number) for label in range(10) for number in numbers]
        ours = CIFAR10DVS(tmp_path, train, split=split)
        for (events, target), (label, number) in zip(ours, expected, strict=True):
            assert_same_events(events, cifar_events(label, number), from_zero=True)
            assert target == label


def test_a_small_cifar_copy_tests_on_its_last_tenth(tmp_path):
    write_cifar(tmp_path, "published", numbers=range(20))
    assert [path[-8:] for path in CIFAR10DVS(tmp_path, False).data[:2]] == ["18.aedat", "19.aedat"]
    assert len(CIFAR10DVS(tmp_path)) == 180


def test_real_aedat2_recordings_read_as_spikingjelly_reads_cifar(data_root, tmp_path):
    theirs = need("spikingjelly.datasets.cifar10_dvs")._load_origin_data
    for path in data_root.glob("recordings/*.aedat"):
        shutil.copy(path, created(tmp_path / "cat" / path.name))
    with pytest.warns(UserWarning, match="lacks the classes airplane, automobile, bird, deer"):
        parts = [CIFAR10DVS(tmp_path, train) for train in (True, False)]
    assert [part.targets for part in parts] == [[3, 3], [3]]
    for part in parts:
        for path, (events, _) in zip(part.data, part, strict=True):
            assert_same_events(events, theirs(path))


def test_tonics_transforms_caches_and_collation_work(tmp_path):
    write_gesture(tmp_path, "published", gesture_trials())
    transforms, size = tonic.transforms, DVSGesture.sensor_size
    steps = [transforms.RandomFlipLR(size, p=1), transforms.RandomFlipPolarity(p=1), ToFrames(size)]
    dataset = DVSGesture(tmp_path, False, transforms.Compose(steps), target_transform=abs)
    assert isinstance(dataset, tonic.Dataset)
    cached = tonic.MemoryCachedDataset(tonic.DiskCachedDataset(dataset, str(tmp_path / "cache")))
    collate = tonic.collation.PadTensors(batch_first=False)
    frames, labels = next(iter(DataLoader(cached, 11, collate_fn=collate, num_workers=1)))
    assert (frames.shape, labels.tolist()) == ((16, 11, 2, 128, 128), list(range(11)))
    events, _ = DVSGesture(tmp_path, False)[3]
    expected = transforms.ToImage(size)(events)[::-1, :, ::-1]
    np.testing.assert_array_equal(frames[:, 3].sum(0), expected)


@pytest.mark.parametrize(
    ("dataset", "layouts"),
    [
        (DVSGesture, r"user01_led\.aedat.*events_np.*ibmGestureTrain"),
        (CIFAR10DVS, r"\.aedat\n.*events_np.*\.aedat4"),
    ],
)
def test_a_missing_set_shows_the_layouts_and_writes_nothing(tmp_path, dataset, layouts):
    for root in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(FileNotFoundError, match=f"(?s){layouts}.*download=True"):
            dataset(root)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["user10_led.aedat", "user10_led_labels.csv"])
def test_a_listed_trial_that_lacks_a_file_is_named(tmp_path, name):
    write_gesture(tmp_path, "published", gesture_trials())
    (tmp_path / "DvsGesture" / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
        DVSGesture(tmp_path)


def test_a_recording_cut_between_packets_is_noticed_by_its_labels(tmp_path):
    write_gesture(tmp_path, "published", trials := gesture_trials())
    (tmp_path / "DvsGesture/user24_lab.aedat").write_bytes(aedat3(trials["user24_lab"][0][:1000]))
    with pytest.raises(ValueError, match=r"user24_lab\.aedat: it ends before the gesture"):
        DVSGesture(tmp_path, train=False)[10]


@each_layout
def test_coordinates_outside_the_sensor_are_refused_by_file(tmp_path, layout):
    events = random_events(50, size=(346, 100))
    write_gesture(tmp_path, layout, {"user01_led": (events, [(1, 0, 10**6)])})
    with pytest.raises(ValueError, match=r"user01_led.*outside the sensor of 128 x 128"):
        DVSGesture(tmp_path)[0]


def test_a_copied_file_is_left_out_and_an_empty_class_is_refused(tmp_path):
    write_cifar(tmp_path, "published", numbers=range(2))
    dog = tmp_path / "CIFAR10-DVS/dog"
    shutil.copy(dog / "cifar10_dog_1.aedat", dog / "cifar10_dog_1 (1).aedat")
    with pytest.warns(UserWarning, match=r"\(1\)\.aedat is left out"):
        assert len(CIFAR10DVS(tmp_path)) == 10
    shutil.rmtree(dog)
    dog.mkdir()
    with pytest.raises(FileNotFoundError, match="dog holds no recording"):
        CIFAR10DVS(tmp_path)


def test_real_nmnist_gives_counts_that_keep_every_event(data_root):
    assert len(load_split("nmnist", data_root / "NMNIST", train=True)) == 1000
    test = pickle.loads(pickle.dumps(load_split("nmnist", data_root, train=False, frames=3)))
    assert (test.kind, test.shape, test.mirrored_labels) == ("events", (6, 34, 34), None)
    paths = sorted(data_root.glob("NMNIST/Test/*/*.bin"))
    for (counts, label), path in zip(test, paths, strict=True):
        assert (label, counts.dtype) == (int(path.parent.name), torch.float32)
        assert counts.sum() == path.stat().st_size // 5
        assert counts[1::2].sum() == read_events(path)["p"].sum()


def test_a_smaller_image_size_gathers_the_events_of_neighbouring_pixels(tmp_path):
    write_cifar(tmp_path, "spikingjelly", numbers=range(2))
    full = load_split("cifar10-dvs", tmp_path, train=None)
    small = load_split("cifar10-dvs", tmp_path, train=None, image_size=(32, 16))
    assert (len(small), small.classes) == (20, CIFAR_CLASSES.split(","))
    assert torch.equal(small[7][0], full[7][0].view(32, 32, 4, 16, 8).sum((2, 4)))
    with pytest.raises(ValueError, match="too few for 224 x 224"):
        load_split("cifar10-dvs", tmp_path, train=True, image_size=224)
