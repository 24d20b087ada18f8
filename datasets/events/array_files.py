"""NumPy's and HDF5's arrays. Each reader raises ValueError with the cause alone."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from lapis_snn.common.extras import require
from lapis_snn.datasets.events.arrays import Column, Events, make_events
from lapis_snn.datasets.events.fields import chosen_camera, column_order, named_fields, stated_unit

METAVISION_FILTER = 0x8ECF
TONICS_FOLDERS = ("ibmgesturetrain", "ibmgesturetest")


def read_npz(path: Path, time_unit: str | None) -> Events:
    """An array a field, as spikingjelly's, or one array of all events."""
    with opened_npz(path) as archive:
        arrays = {name: archive[name] for name in _event_arrays(archive.files)}
    if "frames" in arrays:
        raise ValueError("it holds frames, not events; open its folder with load_split")
    return _from_arrays(arrays, time_unit)


def read_npy(path: Path, time_unit: str | None) -> Events:
    """A structured array, or rows. In tonic's DVS-Gesture they are x, y, p and milliseconds."""
    with _reporting_damage():
        # Mapping checks the header's shape against the file before any memory is taken.
        rows = np.lib.format.open_memmap(path, mode="r")
    is_tonics = path.absolute().parent.parent.name.lower() in TONICS_FOLDERS
    if is_tonics and _is_table(rows) and np.isin(rows[:, 2], (-1, 0, 1)).all():
        return make_events(dict(zip("xypt", rows.T, strict=True)), time_unit or "ms")
    return _from_array(rows, time_unit)


def read_hdf5(path: Path, time_unit: str | None, camera: str | None) -> Events:
    """One camera's stream: a group with a dataset a field, or one dataset of all events."""
    h5py = require("h5py", "events")
    with suppress(ImportError):
        # Importing it registers the Blosc and Zstandard filters, which DSEC and others use.
        import hdf5plugin  # noqa: F401

    with h5py.File(path, "r") as file:
        streams = dict(_streams(file, h5py))
        if not streams:
            raise ValueError("it holds no datasets x, y, t and p, nor a table named events")
        datasets = streams[chosen_camera(list(streams), camera)]
        times = list(datasets.values())[named_fields(datasets).places.get("t", 0)]
        time_unit = _unit_attribute(times.attrs) or time_unit
        arrays = {name: _stored(dataset) for name, dataset in datasets.items()}
    return _from_arrays(arrays, time_unit)


@contextmanager
def opened_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    with _reporting_damage(), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        yield archive


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged archive or array header can raise nearly anything.
        raise ValueError(f"it is cut short or damaged ({error})") from error


def _event_arrays(names: list[str]) -> list[str]:
    if places := named_fields(names).places:
        return [names[place] for place in places.values()]
    return [name for name in names if name in ("events", "frames") or len(names) == 1]


def _is_table(array: Any) -> bool:
    return array.ndim == 2 and array.shape[1] == 4 and array.dtype.kind in "iuf"


def _from_arrays(arrays: Mapping[str, Column], time_unit: str | None) -> Events:
    if len(arrays) == 1 and not named_fields(arrays).places:
        return _from_array(next(iter(arrays.values())), time_unit)
    return _from_named(arrays, time_unit)


def _from_array(array: Column, time_unit: str | None) -> Events:
    if array.dtype.names:
        return _from_named({name: array[name] for name in array.dtype.names}, time_unit)
    if not _is_table(array):
        raise ValueError(f"it holds an array shaped {array.shape}, not rows of x, y, t and p")
    order = column_order(array) if len(array) else "xytp"
    return make_events(dict(zip(order, array.T, strict=True)), time_unit)


def _from_named(arrays: Mapping[str, Column], time_unit: str | None) -> Events:
    places, stated = named_fields(arrays)
    if missing := [name for name in "xytp" if name not in places]:
        raise ValueError(f"it lacks {', '.join(missing)} of the arrays x, y, t and p")
    values = list(arrays.values())
    return make_events({name: values[place] for name, place in places.items()}, stated or time_unit)


def _streams(file: Any, h5py: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The path and the datasets of each stream."""
    items = [file]
    file.visititems(lambda _, item: items.append(item))
    for item in items:
        if isinstance(item, h5py.Group):
            names = [name for name in item if isinstance(item.get(name), h5py.Dataset)]
            if len(places := named_fields(names).places) == 4:
                yield item.name, {names[place]: item[names[place]] for place in places.values()}
        elif isinstance(item, h5py.Dataset):
            is_table = _is_table(item) and "event" in item.name.lower()
            if is_table or len(named_fields(item.dtype.names or ()).places) == 4:
                yield item.name, {"events": item}


def _unit_attribute(attributes: Mapping[str, Any]) -> str | None:
    word = next((attributes[key] for key in ("unit", "units") if key in attributes), "")
    return stated_unit(word.decode(errors="replace") if isinstance(word, bytes) else str(word))


def _stored(dataset: Any) -> Column:
    if dataset.id.get_create_plist().get_filter_by_id(METAVISION_FILTER):
        with suppress(OSError):
            return dataset[()]
        raise ValueError(
            "its events are compressed with Prophesee's ECF; add that plugin's folder to "
            "HDF5_PLUGIN_PATH, or read the .raw file"
        )
    # HDF5 fills in zeros for whatever was never written, however large the dataset claims to be.
    if dataset.size and not dataset.is_virtual and dataset.id.get_storage_size() == 0:
        raise ValueError(f"its dataset {dataset.name} was never written")
    return dataset[()]
