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
# These formats count in microseconds.
CAMERA_READERS: dict[str, Callable[[Path], Events]] = {
    ".aedat": read_aedat,
    ".aedat2": read_aedat,
    ".aedat4": read_aedat,
    ".dat": read_dat,
    ".raw": read_raw,
    ".bin": read_bin,
    ".bs2": read_bs2,
}
# These hold any numbers, and so take a time unit.
TABLE_READERS: dict[str, Callable[[Path, str | None], Events]] = {
    ".npz": read_npz,
    ".npy": read_npy,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
    **dict.fromkeys(TEXT_SUFFIXES, read_text),
}
SUFFIXES = (*CAMERA_READERS, *TABLE_READERS)


def read_events(path: PathLike, time_unit: str | None = None) -> Events:
    """Read every polarity event of a file, with the coordinates and times that it stores.

    Args:
        path: AEDAT 2.0, 3.1 or 4.0 (``.aedat``, ``.aedat4``), Prophesee's ``.dat`` or ``.raw``,
            N-MNIST's ``.bin``, SLAYER's ``.bs2``, ``.npz``, ``.npy``, HDF5, text or CSV.
        time_unit: ``"s"``, ``"ms"``, ``"us"`` or ``"ns"``, where the file does not say. Without
            it, whole numbers are microseconds and fractions are refused.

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
