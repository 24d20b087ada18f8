"""Every data set by its name."""

from collections.abc import Sequence
from pathlib import Path

from lapis_snn.common.counts import check_count
from lapis_snn.common.files import PathLike, as_path
from lapis_snn.datasets.cifar import load_cifar
from lapis_snn.datasets.digits import load_digits
from lapis_snn.datasets.events.event_preprocessing import EventPreprocessing
from lapis_snn.datasets.events.frames_split import EVENT_SETS, Request, load_event_set
from lapis_snn.datasets.events.own_recordings import load_recordings
from lapis_snn.datasets.folder import load_folder
from lapis_snn.datasets.folder_layout import LAYOUTS
from lapis_snn.datasets.preprocessing import Preprocessed, Preprocessing
from lapis_snn.datasets.split import Split

EVENT_NAMES = (*EVENT_SETS, "recordings")
OWN_NAMES = ("folder", "recordings")
NAMES = ("digits", "cifar10", "cifar100", "folder", *EVENT_NAMES)


def load_split(
    name: str,
    root: PathLike | None = None,
    *,
    train: bool | None,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    frames: int = 16,
    layout: str = "auto",
    encoding: str = "frames",
    window: int = 15,
    time_unit: str | None = None,
    camera: str | None = None,
    sensor_size: tuple[int, int, int] | None = None,
    preprocessing: Preprocessing | EventPreprocessing | None = None,
    frame_ms: float | None = None,
    input_ms: float | None = None,
    memory_ms: float | None = None,
) -> Split:
    """Open one part of a data set, ready for a ``DataLoader``.

    In a folder, parts may also have names such as ``training_set`` or ``pets_test``. Labels follow
    the alphabetical order of the class folders, or their values if all are numbers. Images keep
    their size if they share one of at most 224 pixels, and are otherwise cut to a square. Hidden
    files are ignored, and other stray files get a warning. A part of up to 512 MiB is decoded once,
    and a larger one file by file.

    In a published event set, times start at a recording's first event. A trial that lies in both
    parts is refused, and a copy such as ``3 (1).npy`` is left out.

    Args:
        name: One of ``NAMES``.
        root: The set's own folder or its parent. The digits need none.
        train: True for the training part, False for the test part, None for both.
        image_size: A side or ``(height, width)``. A folder's images are scaled to it, and events
            are gathered into that many pixels. The digits and CIFAR have only their own size.
        channels: 1 or 3 for a folder. Any other set has only its own number.
        frames: How many frames a recording is cut into.
        layout: Of a folder, where its names do not tell. Its subfolders are the classes, and with
            ``"classes"`` a fifth of the files is for testing, with ``"test"`` all of them.
            ``"every-fifth"`` draws that fifth by position, as earlier releases did.
        encoding: Of recordings: ``"frames"``, or ``"first-spike"`` for the time of each pixel's
            first event.
        window: The model's. It is the number of steps of first-spike codes.
        time_unit: Of a folder of ``"recordings"``, as in `read_events`.
        camera: Likewise.
        sensor_size: Of a folder of ``"recordings"``: ``(W, H, 2)``. By default it is the smallest
            that holds all events.
        preprocessing: A model's own. It sets the shape, and normalises images or frames recordings.
        frame_ms: For a model of streams, as in `EventPreprocessing`. A sample is then a recording's
            busiest input, and `train` draws others. By default a side has at most 48 pixels.
        input_ms: Likewise; by default 30% of a usual recording, and at most 1.2 s.
        memory_ms: Likewise; by default 45%, and at most 1.8 s.

    Returns:
        Images ``[C, H, W]`` in ``0..1``, event counts ``[2 * frames, H, W]``, or first-spike codes
        ``[2, H, W]`` divided by ``window``; with labels.

    >>> load_split("digits", train=False)
    Split(355 samples of images (1, 8, 8), 10 classes)
    """
    if name not in NAMES:
        raise ValueError(f"name must be one of {', '.join(NAMES)}; got {name!r}")
    if layout not in (LAYOUTS if name in OWN_NAMES else ("auto",)):
        raise ValueError(f"layout is for a folder, and one of {', '.join(LAYOUTS)}; got {layout!r}")
    size = None if image_size is None else _height_and_width(image_size)
    channels = None if channels is None else check_count("channels", channels)
    kept = preprocessing if isinstance(preprocessing, EventPreprocessing) else None
    if kept and name not in EVENT_NAMES:
        raise ValueError(f"the model was made for event recordings, but {name} holds images")
    if encoding != "frames" and name not in EVENT_NAMES:
        raise ValueError(f"encoding (--encoding) is for event recordings, but {name} holds images")
    if frame_ms is not None and name not in EVENT_NAMES:
        raise ValueError(f"frame_ms (--frame-ms) is for event recordings, but {name} holds images")
    if (time_unit or camera or sensor_size) and name != "recordings":
        raise ValueError(
            "time_unit (--time-unit), camera (--camera) and sensor_size (--sensor) are for your "
            f"own recordings, not for {name}"
        )
    if preprocessing and not kept and name in EVENT_NAMES:
        raise ValueError(f"the model was made for photographs, but {name} holds events")
    if preprocessing:
        channels, size = preprocessing.shape[0], preprocessing.shape[1:]
    if kept:
        time_unit, camera = time_unit or kept.time_unit, camera or kept.camera
    lengths = frame_ms, input_ms, memory_ms
    request = Request(
        encoding, frames, window, size, sensor_size, time_unit, camera, kept, *lengths
    )
    of_images = preprocessing if isinstance(preprocessing, Preprocessing) else None
    if name == "folder":
        return load_folder(_existing(name, root), train, size, channels, layout, of_images)
    if name == "digits":
        split = load_digits(train)
    elif name == "recordings":
        split = load_recordings(_existing(name, root), train, layout, request)
    elif name in EVENT_SETS:
        split = load_event_set(EVENT_SETS[name], _existing(name, root), train, request)
    else:
        split = load_cifar(name, _existing(name, root), train)
    if of_images:
        return Preprocessed(split, of_images)
    wanted = (channels or split.shape[0], *(size or split.shape[1:]))
    if wanted != split.shape:
        raise ValueError(
            f"{name} has samples shaped {split.shape} (channels, height, width), but {wanted} "
            "is needed; choose data and a model that fit each other"
        )
    return split


def _height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    sides = size if isinstance(size, Sequence) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"image_size must be a side or (height, width), got {size!r}")
    return check_count("image_size", sides[0]), check_count("image_size", sides[1])


def _existing(name: str, root: PathLike | None) -> Path:
    if root is None:
        raise ValueError(f"{name} is read from disk; name its folder with root (--root)")
    folder = as_path(root)
    if folder.is_file():
        raise ValueError(
            f"root must be a folder, but {folder} is a file; unpack it if it is an archive"
        )
    return folder
