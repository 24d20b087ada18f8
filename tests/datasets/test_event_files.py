import struct

import numpy as np
import pytest

from lapis_snn.datasets import read_events
from tests.datasets.writers import (
    AEDAT3_HEADER,
    aedat2,
    aedat3,
    aedat4,
    aedat4_frame,
    assert_same_events,
    five_bytes,
    packet,
    polarity_body,
    random_events,
    read_back,
)
from tests.support import need

EVENTS = random_events(250)


def test_every_real_nmnist_recording_reads_as_in_tonic(data_root):
    io = need("tonic.io")
    paths = sorted(data_root.glob("NMNIST/*/*/*.bin"))
    assert len(paths) == 1100
    for path in paths:
        ours = read_events(path)
        assert ours.dtype == io.events_struct
        assert ours.tobytes() == io.read_mnist_file(path, io.events_struct).tobytes()


def test_an_overflow_mark_in_a_bin_file_reads_as_in_tonic(tmp_path):
    io = need("tonic.io")
    ours = read_back(tmp_path / "a.bin", bytes([1, 2, 128, 0, 9, 0, 240, 0, 0, 0, 3, 4, 0, 0, 5]))
    assert ours["t"].tolist() == [9, 8197]
    assert_same_events(ours, io.read_mnist_file(tmp_path / "a.bin", io.events_struct))


@pytest.mark.parametrize("name", ["davis.aedat4", "tonic_sample.aedat4"])
def test_real_aedat4_recordings_read_as_in_tonic(data_root, name):
    need("aedat")
    path = data_root / "recordings" / name
    assert_same_events(read_events(path), need("tonic.io").read_aedat4(path))


@pytest.mark.parametrize("gesture", [2, 3, 5, 6, 7])
def test_aedat3_with_other_packets_and_an_overflow_reads_as_in_spikingjelly(
    data_root, tmp_path, gesture
):
    real = np.load(data_root / f"dvs-gesture/user02_led_class{gesture}.npz")
    events = random_events(len(real["t"]))
    events["x"], events["y"] = real["x"], real["y"]
    events["t"] = real["t"] - int(np.median(real["t"])) + 2**31
    ours = read_back(tmp_path / "a.aedat", aedat3(events, per_packet=1000))
    assert ours["t"][0] < 2**31 < ours["t"][-1]
    assert_same_events(ours, events)
    assert_same_events(
        ours, need("spikingjelly.datasets.utils").load_aedat_v3(tmp_path / "a.aedat")
    )


def test_aedat3_leaves_out_invalid_events_and_unused_capacity(tmp_path):
    valid = np.arange(250) % 3 > 0
    content = (
        AEDAT3_HEADER
        + packet(2, 37, bytes(37))
        + packet(1, 8, b"")
        + packet(1, 8, polarity_body(EVENTS, valid) + b"\xff" * 16, number=250, valid=valid.sum())
    )
    assert_same_events(read_back(tmp_path / "a.aedat", content), EVENTS[valid])


def test_aedat2_unwraps_its_clock_and_leaves_out_external_triggers(tmp_path):
    events = random_events(250, start=2**32 - 500_000)
    trigger = struct.pack(">II", 0x8000, 600_000)
    assert_same_events(read_back(tmp_path / "a.aedat", aedat2(events) + trigger), events)


def test_the_header_decides_the_version_whatever_the_suffix(tmp_path):
    need("aedat")
    assert_same_events(read_back(tmp_path / "a.AEDAT", aedat4(EVENTS)), EVENTS)


def test_a_sixteen_bit_frame_in_aedat4_is_passed_over(tmp_path):
    need("aedat")
    content = aedat4(EVENTS, kinds=(b"EVTS", b"FRME")) + aedat4_frame()
    assert_same_events(read_back(tmp_path / "a.aedat4", content), EVENTS)


def test_milliseconds_come_back_as_the_exact_microseconds(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2, 1, 1.001], [3, 4, 0, 4.35]])
    assert read_events(tmp_path / "a.npy", "ms").tolist() == [
        (1, 2, 1001, True),
        (3, 4, 4350, False),
    ]


def header_claiming(capacity, size=8):
    return AEDAT3_HEADER + struct.pack("<hhIiiIII", 1, 1, size, 4, 0, *[capacity] * 3) + bytes(80)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.aedat", b"", "empty"),
        ("a.aedat", b"<html>", "does not begin with #!AER-DAT"),
        ("a.aedat", b"#!AER-DAT1.0\r\n", "AEDAT 1.0"),
        ("a.aedat", aedat2(EVENTS)[:-3], "cut short"),
        ("a.aedat", aedat2(EVENTS)[:20], "cut short inside its header"),
        ("a.aedat", aedat2(EVENTS) + struct.pack(">II", 200 << 22, 0), "outside the sensor"),
        ("a.aedat", aedat3(EVENTS)[:28], "header is cut short"),
        ("a.aedat", aedat3(EVENTS)[:70], "cut short"),
        ("a.aedat", aedat3(EVENTS)[:500], "cut short"),
        ("a.aedat", header_claiming(2**31 - 1), "claims more"),
        ("a.aedat", header_claiming(2**32 - 1, size=2**32 - 1), "claims more"),
        ("a.aedat", header_claiming(10, size=0), "contradicts"),
        ("a.aedat4", aedat4(EVENTS)[:-9], "cut short"),
        ("a.aedat4", aedat4(EVENTS)[:40], "cut short"),
        ("a.bin", bytes(12), "cut short"),
        ("a.npz", b"PK\x03\x04", "cut short"),
        ("a.npy", b"\x93NUMPY", "cut short"),
        ("a.npy", b"\x93NUMPY\x01\x00\x02\x00{(", "damaged"),
        ("a.png", b"x,y,t,p", "must end in .aedat"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, cause):
    if name.endswith("aedat4"):
        need("aedat")
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_back(tmp_path / name, content)


@pytest.mark.parametrize(
    "where", ["header", "description", "packet", "packet's buffer", "events", "root table"]
)
def test_an_aedat4_length_of_four_gigabytes_is_refused(tmp_path, where):
    need("aedat")
    content = bytearray(aedat4(EVENTS))
    body = content.rindex(b"EVTS")
    places = {"header": 14, "root table": 18, "description": content.index(b"<dv") - 4}
    places |= {"packet": body - 12, "packet's buffer": body - 8, "events": body + 20}
    struct.pack_into("<I", content, places[where], 2**32 - 16)
    with pytest.raises(ValueError, match=r"a\.aedat4.*(claims|outside)"):
        read_back(tmp_path / "a.aedat4", content)


@pytest.mark.parametrize("length", [100, 3075, 30_730])
def test_no_piece_of_a_cifar_batch_reads_as_events(data_root, tmp_path, length):
    images = (data_root / "cifar-10-batches-bin/test_batch.bin").read_bytes()
    for start in range(0, 100 * 3073, 3073):
        with pytest.raises(ValueError, match="not a camera's events"):
            read_back(tmp_path / "a.bin", images[start : start + length])


def test_a_real_bs2_file_reads_as_in_tonic(data_root):
    io, path = need("tonic.io"), data_root / "cameras/slayer.bs2"
    assert_same_events(read_events(path), io.read_mnist_file(path, io.events_struct))


def test_a_bs2_file_may_be_unsorted_and_use_row_240(tmp_path):
    events = EVENTS[::-1].copy()
    events["y"][3] = 240
    assert_same_events(read_back(tmp_path / "a.bs2", five_bytes(events)), events)


def test_an_npy_header_that_claims_terabytes_is_refused(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**12, 4)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match=r"a\.npy.*cut short"):
        read_events(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"p": None}, "lacks p"),
        ({"x": [65_537]}, "x = 65537"),
        ({"y": [0.5]}, "whole numbers"),
        ({"t": [np.nan]}, "finite"),
        ({"t": [2**63]}, "below 2"),
        ({"p": [255]}, "polarity 255"),
        ({"t": [1, 2]}, "one number an event"),
        ({"x": np.array([{}])}, "damaged"),
    ],
)
def test_arrays_that_are_no_events_are_refused(tmp_path, change, cause):
    fields = {"x": [1], "y": [1], "t": [1], "p": [1]} | change
    np.savez(tmp_path / "a.npz", **{k: v for k, v in fields.items() if v is not None})
    with pytest.raises(ValueError, match=f"a.npz.*{cause}"):
        read_events(tmp_path / "a.npz")
