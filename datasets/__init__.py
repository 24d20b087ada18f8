"""Image sets, event recordings and their framing."""

from typing import TYPE_CHECKING, Any

from lapis_snn.datasets.events.augment import RandomFlip, RandomShift
from lapis_snn.datasets.events.cache import DiskCache
from lapis_snn.datasets.events.event_preprocessing import EventPreprocessing
from lapis_snn.datasets.events.files import read_events
from lapis_snn.datasets.events.framing import ToFirstSpikeCodes, ToFrames
from lapis_snn.datasets.images import read_image
from lapis_snn.datasets.loading import NAMES, load_split
from lapis_snn.datasets.preprocessing import Preprocessing
from lapis_snn.datasets.split import Split

if TYPE_CHECKING:
    from lapis_snn.datasets.events.tonic_sets import CIFAR10DVS, DVSGesture, NCars

__all__ = [
    "CIFAR10DVS",
    "NAMES",
    "DVSGesture",
    "DiskCache",
    "EventPreprocessing",
    "NCars",
    "Preprocessing",
    "RandomFlip",
    "RandomShift",
    "Split",
    "ToFirstSpikeCodes",
    "ToFrames",
    "load_split",
    "read_events",
    "read_image",
]


def __getattr__(name: str) -> Any:
    """Import tonic only for the classes that derive from it."""
    if name not in ("CIFAR10DVS", "DVSGesture", "NCars"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lapis_snn.datasets.events import tonic_sets

    return getattr(tonic_sets, name)
