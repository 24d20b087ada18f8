"""Reading one recording, in the format that its name and header tell."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lapis_snn.common.files import PathLike, as_path
from lapis_snn.datasets.events.aedat_files import read_aedat
from lapis_snn.datasets.events.array_files import read_hdf5, read_npy, read_npz
from lapis_snn.datasets.events.arrays import NANOSECONDS, Events
from lapis_snn.datasets.events.five_byte_files import read_bin, read_bs2
from lapis_snn.datasets.events.prophesee_files import read_dat, read_raw
from lapis_snn.datasets.events.text_files import read_text

TEXT_SUFFIXES = (".txt", ".csv", ".tsv")
# Formats that may hold several cameras.
AEDAT_SUFFIXES, HDF5_SUFFIXES = (".aedat", ".aedat2", ".aedat4"), (".h5", ".hdf5")
# These formats count in microseconds, as AEDAT does.
CAMERA_READERS: dict[str, Callable[[Path], Events]] = {
    ".dat": read_dat,
    ".raw": read_raw,
    ".bin": read_bin,
    ".bs2": read_bs2,
}
# These hold any numbers, as HDF5 does, and so take a time unit.
TABLE_READERS: dict[str, Callable[[Path, str | None], Events]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}
SUFFIXES = (*AEDAT_SUFFIXES, *CAMERA_READERS, *HDF5_SUFFIXES, *TABLE_READERS)


def read_events(
    path: PathLike, time_unit: str | None = None, *, camera: str | None = None
) -> Events:
    """Read every polarity event of a file, with the coordinates and times that it stores.

    Clocks that wrap are unwrapped. Frames, IMU words and triggers are left out. An AEDAT 2.0 file
    that names no chip is told by its addresses. In EVT 3, rows outside the sensor are dropped, as
    Prophesee drops them.

    In a table, fields may have their usual other names, such as ``timestamp``. Unnamed columns
    follow a note such as ``# Format: t y x p``. Without one they are t, x, y, p or x, y, p, t or x,
    y, t, p, whichever their values fit. The time unit comes from a name such as ``t_ms``, a note,
    an HDF5 attribute ``units``, or ``time_unit``; in tonic's DVS-Gesture folders it is
    milliseconds. DSEC's ``t_offset`` is not added. Text is UTF-8, with any usual separator, decimal
    commas, quotes and comments, but a time that a spreadsheet has rounded is refused.

    Prophesee's EVT 2.1 is not read, and Metavision's ECF compression needs its HDF5 plugin. EVT 3
    cannot measure a gap of over 15 s. Most formats store no length, so a cut exactly between two
    events cannot be noticed. Overwritten bytes in an uncompressed AEDAT 4 file can end the process.

    Args:
        path: AEDAT 2.0, 3.1 or 4.0 (``.aedat``, ``.aedat4``), Prophesee's ``.dat`` or ``.raw``,
            N-MNIST's ``.bin``, SLAYER's ``.bs2``, ``.npz``, ``.npy``, HDF5, text or CSV.
        time_unit: ``"s"``, ``"ms"``, ``"us"`` or ``"ns"``, where the file does not say. Without
            it, whole numbers are microseconds and fractions are refused.
        camera: In a file of several: a part of one's HDF5 path, such as ``"left"``, or the number
            of its AEDAT 4 stream, such as ``"0"``.

    Returns:
        tonic's structured array: ``x`` and ``y`` in int16, ``t`` in microseconds in int64, and
        ``p`` as bool.
    """
    check_time_unit(time_unit)
    file = as_path(path)
    suffix = file.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"{file} is not a recording: its name must end in {', '.join(SUFFIXES)}")
    with naming(file):
        if suffix in AEDAT_SUFFIXES:
            return read_aedat(file, camera)
        if suffix in HDF5_SUFFIXES:
            return read_hdf5(file, time_unit, camera)
        if suffix in CAMERA_READERS:
            return CAMERA_READERS[suffix](file)
        return TABLE_READERS[suffix](file, time_unit)


def check_time_unit(time_unit: str | None) -> None:
    if time_unit not in (None, *NANOSECONDS):
        raise ValueError(f"time_unit must be one of {', '.join(NANOSECONDS)}; got {time_unit!r}")


@contextmanager
def naming(path: Path, advice: str = "") -> Iterator[None]:
    """Put the file's name in front of whatever is found wrong with it."""
    if not path.is_file():
        raise FileNotFoundError(f"there is no recording at {path}")
    try:
        if path.stat().st_size == 0:
            raise ValueError("it is empty")
        yield
    except (ValueError, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}{advice}") from error
