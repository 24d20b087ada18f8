import struct

import numpy as np
import pytest

from lapis_snn.datasets import read_events
from tests.datasets.writers import (
    FIELDS,
    assert_same_events,
    dat,
    davis_aedat2,
    evt2,
    evt3,
    random_events,
    read_back,
)
from tests.support import need

EVENTS = random_events(250, size=(346, 260))


def test_a_real_davis_recording_reads_as_in_tonic_without_its_frames_and_imu(data_root):
    io, path = need("tonic.io"), data_root / "cameras/davis240c.aedat"
    version, start, _ = io.read_aedat_header_from_file(path)
    is_event = io.get_aer_events_from_file(path, version, start)["address"] < 2**31
    # tonic keeps every word, and turns both axes as for a DAVIS346.
    theirs = io.read_davis_346(path)[2][is_event]
    theirs["x"], theirs["y"] = 345 - theirs["x"], 259 - theirs["y"]
    ours = read_events(path)
    assert not is_event.all()
    assert (ours["x"].max(), ours["y"].max()) == (239, 179)
    assert_same_events(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"header": b""}], ids=["named", "unnamed"])
@pytest.mark.parametrize("first", [(5, 7), (3, 140), (165, 140)])
def test_a_davis_recording_may_begin_with_the_bytes_of_a_comment(tmp_path, options, first):
    events = EVENTS.copy()
    events["x"][0], events["y"][0] = first
    assert_same_events(read_back(tmp_path / "a.aedat", davis_aedat2(events, **options)), events)


def test_every_real_ncars_recording_reads_as_in_expelliarmus(data_root):
    wizard = need("expelliarmus").Wizard("dat")
    paths = sorted(data_root.glob("NCARS/n-cars_test/*/*.dat"))
    assert len(paths) >= 200
    for path in paths:
        assert_same_events(read_events(path), wizard.read(path))


def test_real_evt2_reads_as_in_expelliarmus(data_root):
    path = data_root / "cameras/evt2.raw"
    assert_same_events(read_events(path), need("expelliarmus").Wizard("evt2").read(path))


def evt3_word_by_word(content):
    high = None
    for (word,) in struct.iter_unpack("<H", content):
        kind, value = divmod(word, 4096)
        if kind == 8 and value * 4096 != high:
            t = high = value * 4096
        elif kind == 6:
            t = high + value
        elif kind == 0:
            y = value % 2048
        elif kind == 2:
            yield value % 2048, y, t, value // 2048
        elif kind == 3:
            p, x = divmod(value, 2048)
        elif kind in (4, 5):
            width = 12 if kind == 4 else 8
            yield from ((x + bit, y, t, p) for bit in range(width) if value >> bit & 1)
            x += width


def test_real_evt3_reads_as_its_specification_says(data_root):
    path = data_root / "cameras/evt3.raw"
    ours, words = read_events(path), path.read_bytes().partition(b"% system_ID 48\n")[2]
    assert_same_events(ours, np.array(list(evt3_word_by_word(words)), FIELDS))
    # expelliarmus adds 4,096 us whenever the low bits of the clock step back.
    theirs = need("expelliarmus").Wizard("evt3").read(path)
    assert all(np.array_equal(ours[name], theirs[name]) for name in "xyp")


@pytest.mark.parametrize(
    ("name", "write", "bits"), [("a.dat", dat, 32), ("a.raw", evt2, 34), ("a.raw", evt3, 24)]
)
def test_a_prophesee_clock_is_unwrapped(tmp_path, name, write, bits):
    events = random_events(250, start=2**bits - 5000, span=10_000, size=(1280, 720))
    assert_same_events(read_back(tmp_path / name, write(events)), events)


@pytest.mark.parametrize("gap", [46_000, 3_000_000, 12_000_000])
def test_evt3_bears_a_long_gap_across_its_clocks_wrap(tmp_path, gap):
    events = EVENTS[:4].copy()
    events["t"] = np.array([-gap // 2, gap // 2, 2**24 - gap // 2, 2**24 + gap // 2]) + 2**24
    assert_same_events(read_back(tmp_path / "a.raw", evt3(events)), events)


def test_evt3_keeps_its_time_when_the_high_bits_repeat(tmp_path):
    words = np.array(
        [0x2001, 0x8005, 0x6F00, 0x0007, 0x2001, 0x8005, 0x2802, 0x8006, 0x2003], "<u2"
    )
    events = read_back(tmp_path / "a.raw", b"% evt 3.0\n" + words.tobytes())
    assert events.tolist() == [(1, 7, 0x5F00, False), (2, 7, 0x5F00, True), (3, 7, 0x6000, False)]


def test_evt3_drops_a_stray_row_but_refuses_another_sensor(tmp_path):
    events, header = EVENTS.copy(), b"% evt 3.0\n% geometry 346x260\n"
    events["y"][9] = 2000
    assert_same_events(read_back(tmp_path / "a.raw", evt3(events, header)), np.delete(events, 9))
    with pytest.raises(ValueError, match="outside the sensor of 346 x 100"):
        read_back(tmp_path / "a.raw", evt3(EVENTS, header.replace(b"260", b"100")))


@pytest.mark.parametrize(
    ("header", "left", "rows"),
    [
        (b"", 0, 480),
        (b"", 512, 480),
        (b"# AEChip: ch.unizh.ini.jaer.chip.retina.DVS640\r\n", 0, 20),
        (b"# This is a raw AE data file created by AEDat2Output in v2e\r\n", 0, 20),
    ],
)
def test_a_dvs640_is_known_by_its_header_or_its_addresses(tmp_path, header, left, rows):
    events = random_events(250, size=(640 - left, rows))
    events["x"] += left
    pairs = np.stack([events["y"] << 11 | events["x"] << 1 | events["p"], events["t"]], 1)
    content = b"#!AER-DAT2.0\r\n" + header + pairs.astype(">u4").tobytes()
    assert_same_events(read_back(tmp_path / "a.aedat", content), events)


@pytest.mark.parametrize("end", [b"", b"% end\n"])
@pytest.mark.parametrize(("write", "shift"), [(evt2, 6), (evt3, 12)])
def test_a_newer_header_is_read_and_data_may_begin_with_a_percent_sign(tmp_path, write, shift, end):
    events = random_events(250, start=ord("%") << shift, span=50)
    header = f"% format {write.__name__.upper()};height=720;width=1280\n".encode() + end
    assert_same_events(read_back(tmp_path / "a.raw", write(events, header)), events)


@pytest.mark.parametrize(("name", "write"), [("a.dat", dat), ("a.raw", evt2), ("a.raw", evt3)])
def test_a_recording_with_no_events_is_empty(tmp_path, name, write):
    assert len(read_back(tmp_path / name, write(EVENTS[:0]))) == 0


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.dat", bytes(100), "does not begin"),
        ("a.dat", dat(EVENTS)[:-3], "cut short"),
        ("a.dat", b"% Version 2\n% Da", "cut short inside its header"),
        ("a.dat", b"% Version 2\n\x0e\x08", "type 14"),
        ("a.dat", dat(EVENTS, b"% Version 1\n"), "version 1"),
        ("a.dat", dat(EVENTS, b"% Height 240\n% Width 304\n"), "outside the sensor of 304 x 240"),
        ("a.raw", evt2(EVENTS, b"% evt 2.0\n% geometry 320x320\n"), "outside the sensor"),
        ("a.raw", evt2(EVENTS)[:-1], "cut short"),
        ("a.raw", evt3(EVENTS)[:-1], "cut short"),
        ("a.raw", b"% evt 2.1\n", "EVT 2.1"),
        ("a.raw", b"% format EVT21;height=320;width=320\n", "EVT 21"),
        ("a.raw", b"% Date 2020\n", "names no encoding"),
        ("a.aedat", davis_aedat2(EVENTS, b"# AEChip: chip.CochleaAMS1c\r\n"), "CochleaAMS1c"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_broken_file_is_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_back(tmp_path / name, content)
