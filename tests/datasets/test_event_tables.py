from decimal import Decimal

import numpy as np
import pytest

from lapis_snn.datasets import ToFrames, load_split, read_events
from lapis_snn.datasets.events import tables
from tests.datasets.writers import assert_same_events, created, random_events, read_back
from tests.support import need

EVENTS = random_events(50, start=1_500_000, size=(1280, 720))


def lines(row, header="", end=""):
    """``row`` is a format over t, x, y and p, the time in s and ms, a sign, a bool and an index."""
    return (
        header
        + "".join(
            row.format(t=t, x=x, y=y, p=p, s=t / 1e6, ms=t / 1e3, sign=2 * p - 1, on=bool(p), i=i)
            + "\n"
            for i, (x, y, t, p) in enumerate(EVENTS.tolist())
        )
        + end
    )


PLAIN = lines("{t},{x},{y},{p}", "t,x,y,p\n")
SAVED = {
    "plain": PLAIN,
    "no header": lines("{t} {x} {y} {p}"),
    "Prophesee": lines("{x},{y},{p},{t}", "%geometry:1280,720\n"),
    "x, y, t, p": lines("{x}\t{y}\t{t}\t{sign}"),
    "sensor size first": lines("{t} {x} {y} {p}", "1280 720\n"),
    "Windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "old Mac": PLAIN.replace("\n", "\r").rstrip(),
    "pandas": lines("{i},{y},{x},{on},{t}", ",y,x,Polarity,Timestamp\n"),
    "NumPy": lines("{y:.18e} {x:.18e} {t:.18e} {p:.18e}", "# y x t p\n"),
    "R": lines('"{i}",{t},{x},{y},{p}', '"","t","x","y","p"\n'),
    "aligned": lines("  {t:>9} {x:>5} {y:>5}  {p}  "),
    "spaces after commas": lines("{t}, {x}, {y}, {p}", "t, x, y, p\n"),
    "quotes after spaces": lines('"{t}", "{x}", "{y}", "{p}"'),
    "notes": lines('{t},{x},{y},{p},"a, b"', "t,x,y,p,note\n"),
    "title and blank rows": lines("{t},{x},{y},{p},", "Run 7,,,,\n,,,,\nt,x,y,p,\n", ",,,,\n\n"),
    "title about x and y": "Events by x and y\n" + PLAIN,
    "joined": PLAIN.replace("\n", "\n# more\nt,x,y,p\n", 3),
    "unit in the header": lines("{s:.6f} {x} {y} {p}", "time [s] x y p\n"),
    "unit below the header": lines("{ms:.3f},{x},{y},{p}", "t,x,y,p\nms,px,px,\n"),
    "decimal commas": lines("{ms:.3f};{x};{y};{p}", "sep=;\nt_ms;x;y;p\n").replace(".", ","),
    "a format note": lines("{t} {y} {x} {p}", "# Format: t y x p\n# 50 events\n"),
    "a format in brackets": lines("{y},{x},{p},{t}", "% columns = [y, x, polarity, time]\n"),
    "a format as a title": lines("{t} {y} {x} {p}", "Format: <t> <y> <x> <p>\n"),
    "v2e": lines(
        "{s:.6f} {x} {y} {p}", "# Format is time (float s), x, y, polarity (0=off, 1=on)\n"
    ),
    "a note that is no order": lines("{t} {x} {y} {p}", "# the fields x, y, t, p of a camera\n"),
    "unit in a note": lines("{ms:.3f} {x} {y} {p}", "# Timestamps are in milliseconds.\n"),
    "header sorted to the end": lines("{t},{y},{x},{p}", end="t,y,x,p\n"),
    "quoted decimal commas": lines('"{s:.6f}",{x},{y},{p}', "t_s,x,y,p\n").replace(".", ","),
    "spaces and decimal commas": lines('"{y},0" "{x},0" "{p},0" "{t},0"', "y x p t\n"),
    "exponents and a blank row": lines("{t:.18e},{x:.18e},{y:.18e},{p:.18e}", end="\n"),
    "thousands": lines('"{t:,}","{x:,}",{y},{p}'),
    "thousands with points": lines("{t:,};{x:,};{y};{p}").replace(",", "."),
}


@pytest.mark.parametrize("block", [7, 1000])
@pytest.mark.parametrize("way", SAVED)
def test_text_reads_alike_however_it_was_saved(tmp_path, monkeypatch, way, block):
    monkeypatch.setattr(tables, "BLOCK_LINES", block)
    assert_same_events(read_back(tmp_path / "a.csv", SAVED[way]), EVENTS)


def test_real_text_in_seconds_reads_as_its_digits_say(data_root):
    path = data_root / "cameras/seconds.txt"
    t, x, y, p = zip(*map(str.split, path.read_text().splitlines()), strict=True)
    expected = {"x": x, "y": y, "p": p, "t": [round(Decimal(each) * 10**6) for each in t]}
    assert_same_events(read_events(path, time_unit="s"), expected)
    with pytest.raises(ValueError, match="give time_unit"):
        read_events(path)


def test_unix_times_keep_every_microsecond(tmp_path):
    nanoseconds = "1700000000123456499 1 2 1\n1700000000123456500 1 2 1\n"
    events = read_back(tmp_path / "a.txt", nanoseconds, time_unit="ns")
    assert events["t"].tolist() == [1700000000123456, 1700000000123457]
    with pytest.raises(ValueError, match="give time_unit"):
        read_events(tmp_path / "a.txt")
    events = read_back(tmp_path / "a.txt", "1700000000.123457 1 2 1", time_unit="s")
    assert events["t"].tolist() == [1700000000123457]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PLAIN + "9,9\n", "line 52"),
        (PLAIN + "0,5,1,2,1\n", "line 52"),
        (PLAIN + "#N/A,1,2,1\n", "line 52"),
        (PLAIN + "nan,1,2,1\n", "line 52"),
        ("t,x,y,p\n1,2\n3,4,5,1\n", "line 2"),
        (lines("{i},{t},{x},{y},{p}"), "line 1.*header"),
        ("51,51.1,1,5\n" + lines("{x},{y},{p},{t}"), "line 1 has y = 51.1"),
        ("0 51 51.1 1\n" + lines("{i} {x} {y} {p}"), "line 1 has y = 51.1"),
        (PLAIN + "\n9,-3,2,1\n", "line 53 has x = -3"),
        (PLAIN + "9,3,2,255\n", "line 52 has p = 255"),
        (lines("{t} {y} {x} {p}", "# time, then y, then x, then p\n"), "line 1 names y before x"),
        ("1 2 3 1\n", "fit each of the orders"),
        ("1 2 3 4\n", "fit none of the orders"),
        ("row,col,time,p\n1,2,3,1\n", "name each of t, x, y, p"),
        ("t,x,y,x,p\n1,2,3,4,1\n", "once"),
        ("Dear reader,\n", "no lines with a number for each"),
        (lines("{t:.2E},{x},{y},{p}"), "lost digits"),
        ("t_us;x;y;p\n1.234;2;3;1\n", "thousands separators"),
        (PLAIN.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if len(value) < 30 else len(value),
)
def test_doubtful_text_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(ValueError, match=f"a.csv.*{cause}"):
        read_back(tmp_path / "a.csv", text)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_seconds_fill_four_frames_once_their_unit_is_given(tmp_path, dtype):
    np.savez(
        tmp_path / "a.npz", t=np.array([0, 0.1, 0.2, 0.3], dtype), **dict.fromkeys("xyp", [0] * 4)
    )
    with pytest.raises(ValueError, match="give time_unit"):
        read_events(tmp_path / "a.npz")
    events = read_events(tmp_path / "a.npz", time_unit="s")
    assert events["t"].tolist() == [0, 100_000, 200_000, 300_000]
    assert ToFrames((1, 1, 2), 4)(events).sum((1, 2, 3)).tolist() == [1, 1, 1, 1]


def test_a_narrow_time_does_not_overflow_in_its_unit(tmp_path):
    np.savez(tmp_path / "a.npz", ts=np.uint16([60_000]), xs=[1], ys=[2], ps=[-1])
    assert read_events(tmp_path / "a.npz", "s").tolist() == [(1, 2, 6 * 10**10, False)]
    with pytest.raises(ValueError, match="time_unit must be one of"):
        read_events(tmp_path / "a.npz", "minutes")


def test_rows_in_an_npy_file_may_have_another_order_and_unit_than_tonics(tmp_path):
    np.save(tmp_path / "a.npy", np.stack([EVENTS[name] for name in "xytp"], 1) / [1, 1, 1e6, 1])
    assert_same_events(read_events(tmp_path / "a.npy", "s"), EVENTS)


@pytest.mark.parametrize("dtype", ["i8", "f8"])
def test_only_tonics_own_folders_hold_rows_in_milliseconds(tmp_path, dtype):
    rows = np.stack([EVENTS[name] for name in "xypt"], 1).astype(dtype)
    np.save(tmp_path / "a.npy", rows)
    assert_same_events(read_events(tmp_path / "a.npy"), EVENTS)
    np.save(path := created(tmp_path / "ibmGestureTest/user24_led/0.npy"), rows / [1, 1, 1, 1000])
    assert_same_events(read_events(path), EVENTS)
    with pytest.raises(ValueError, match="give time_unit"):
        read_events(path.rename(tmp_path / "b.npy"))


def test_one_camera_of_two_is_chosen_by_name_and_the_model_keeps_it(tmp_path):
    sides = {"left": random_events(90, size=(6, 6)), "right": random_events(50, 1, size=(9, 9))}
    for name in ("train/a/0.hdf5", "train/b/0.hdf5", "test/a/0.hdf5"):
        with need("h5py").File(path := created(tmp_path / name), "w") as file:
            for side, events in sides.items():
                rows = [events["x"], events["y"], events["t"] / 1e6, 2 * events["p"] - 1]
                file[f"davis/{side}/events"] = np.stack(rows, 1)
            file["name"] = name
    assert_same_events(read_events(path, "s", camera="right"), sides["right"])
    for camera in (None, "davis", "middle"):
        with pytest.raises(ValueError, match=r"/davis/left/events, /davis/right/events.*--camera"):
            read_events(path, "s", camera=camera)
    kept = load_split(
        "recordings", tmp_path, train=True, time_unit="s", camera="right"
    ).preprocessing
    assert (kept.sensor_size, kept(path).sum()) == ((9, 9, 2), 50)
    assert load_split("recordings", tmp_path, train=False, preprocessing=kept)[0][0].sum() == 50


def group(file, events, prefix="events/", **options):
    for name in "xytp":
        file.create_dataset(prefix + name, data=events[name], **options)


def in_seconds(file, events):
    file.update({"xs": events["x"], "ys": events["y"], "ts": events["t"] / 1e6, "ps": events["p"]})
    file["ts"].attrs["units"] = np.bytes_("seconds")


HDF5 = {
    "DSEC": lambda file, events: group(file, events, **need("hdf5plugin").Blosc()),
    "Metavision": lambda file, events: file.update({"CD/events": events}),
    "v2e": lambda file, events: file.update(events=np.stack([events[n] for n in "txyp"], 1)),
    "a stated unit": in_seconds,
}


@pytest.mark.parametrize("layout", HDF5)
def test_real_events_come_back_from_each_hdf5_layout(data_root, tmp_path, layout):
    events = need("expelliarmus").Wizard("evt2").read(data_root / "cameras/evt2.raw")[::20].copy()
    with need("h5py").File(tmp_path / "a.h5", "w") as file:
        file["boxes"] = np.ones((3, 4))
        HDF5[layout](file, events)
    assert_same_events(read_events(tmp_path / "a.h5"), events)


@pytest.mark.parametrize(
    ("fill", "cause"),
    [
        (lambda file: file.update(x=[1]), "no datasets x, y, t and p"),
        (lambda file: [group(file, EVENTS, side) for side in ("l/", "r/")], "streams /l, /r"),
        (
            lambda file: file.create_dataset("events", (10**12, 4), "f8", chunks=True),
            "never written",
        ),
        (
            lambda file: file.create_dataset(
                "events", (9,), EVENTS.dtype, compression=0x8ECF, allow_unknown_filter=True
            ).id.write_direct_chunk((0,), bytes(9)),
            "ECF",
        ),
    ],
)
def test_an_hdf5_file_without_one_readable_stream_is_refused(tmp_path, fill, cause):
    with need("h5py").File(tmp_path / "a.h5", "w") as file:
        fill(file)
    with pytest.raises(ValueError, match=f"a.h5.*{cause}"):
        read_events(tmp_path / "a.h5")
