"""What a model knows about its data. Every form of the model, and its file, keeps this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lapis_snn.datasets.events.event_preprocessing import EventPreprocessing
from lapis_snn.datasets.preprocessing import Preprocessing
from lapis_snn.datasets.split import Split

AnyPreprocessing = Preprocessing | EventPreprocessing


@dataclass(frozen=True, repr=False)
class TrainingSamples:
    """A model's ``trained_on``, by which a score can leave its training samples out.

    Attributes:
        digests: Signed 64-bit digests of the samples' files and of their content.
        by_position: Whether the model is from a file without this record. If it was trained on
            a folder with no test part, then every fifth file of each class was held out.
    """

    digests: frozenset[int] = frozenset()
    by_position: bool = False


def preprocessing_of(model: object) -> AnyPreprocessing | None:
    """A user's own model may have a layer of that name."""
    found = getattr(model, "preprocessing", None)
    return found if isinstance(found, AnyPreprocessing) else None


def check_preprocessing(preprocessing: object, input_shape: Sequence[int]) -> None:
    """Refuse anything but a preprocessing that gives samples of ``input_shape``."""
    if not isinstance(preprocessing, AnyPreprocessing):
        raise ValueError(
            "preprocessing must be a Preprocessing or an EventPreprocessing of lapis_snn.datasets, "
            f"got {type(preprocessing).__name__}; a file cannot hold other code"
        )
    if tuple(preprocessing.shape) != tuple(input_shape):
        raise ValueError(
            f"preprocessing gives samples shaped {list(preprocessing.shape)}, but the model takes "
            f"{list(input_shape)}; give it that shape, or let the model reshape its input"
        )


def carry_over(source: object, target: Any) -> None:
    """Give another form of a model its class names, preprocessing and training samples."""
    target.class_names = getattr(source, "class_names", None)
    target.preprocessing = preprocessing_of(source)
    target.trained_on = getattr(source, "trained_on", None)


def remember_data(model: Any, split: Split) -> None:
    """Note on a model how the samples of its training were made."""
    has_own = getattr(model, "preprocessing", None) is not preprocessing_of(model)
    if split.preprocessing and not has_own:
        model.preprocessing = split.preprocessing
