"""What a model knows about its data. Every form of the model, and its file, keeps this."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lapis_snn.datasets.bad_files import read_each
from lapis_snn.datasets.events.event_preprocessing import EventPreprocessing
from lapis_snn.datasets.preprocessing import Preprocessing
from lapis_snn.datasets.split import Identity, Split

AnyPreprocessing = Preprocessing | EventPreprocessing


@dataclass(frozen=True, repr=False)
class TrainingSamples:
    """A model's ``trained_on``, by which a score can leave its training samples out.

    Attributes:
        digests: Signed 64-bit digests of the samples' files and of their content.
        by_position: Whether every fifth file of each class was held out, if the model was trained
            on a folder with no test part. So it is for every file without this record.
    """

    digests: frozenset[int] = frozenset()
    by_position: bool = False


def preprocessing_of(model: object) -> AnyPreprocessing | None:
    """A user's own model may have a layer of that name."""
    found = getattr(model, "preprocessing", None)
    return found if isinstance(found, AnyPreprocessing) else None


def is_for_streams(holder: object) -> bool:
    """Whether a model's or a split's frames follow the clock."""
    return getattr(preprocessing_of(holder), "frame_ms", None) is not None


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


def names_in_order(names: Iterable[object] | Mapping[Any, Any]) -> list[str]:
    """Class names as a list, also from a dict of index and name, either way round.

    >>> names_in_order({"1": "dog", "0": "cat"}), names_in_order({"dog": 1, "cat": 0})
    (['cat', 'dog'], ['cat', 'dog'])
    """
    if not isinstance(names, Mapping):
        return [str(name) for name in names]
    indices = [str(index) for index in range(len(names))]
    readings = [{str(k): v for k, v in names.items()}, {str(v): k for k, v in names.items()}]
    if all(isinstance(value, int) for value in names.values()):
        readings.reverse()
    for by_index in readings:
        if by_index.keys() == set(indices):
            return [str(by_index[index]) for index in indices]
    raise ValueError(
        f"a dict of {len(names)} class names must number them 0 to {len(names) - 1}; give a list "
        "with a name for each logit"
    )


def carry_over(source: object, target: Any) -> None:
    """Give another form of a model its class names, preprocessing and training samples."""
    names = getattr(source, "class_names", None)
    target.class_names = None if names is None else names_in_order(names)
    target.preprocessing = preprocessing_of(source)
    target.trained_on = getattr(source, "trained_on", None)


def remember_data(model: Any, split: Split) -> None:
    """Note on a model which samples it is trained on, and how they were made."""
    has_own = getattr(model, "preprocessing", None) is not preprocessing_of(model)
    if split.preprocessing and not has_own:
        model.preprocessing = split.preprocessing
    if digests := {digest for each in identities(split) for digest in each.digests}:
        before = getattr(model, "trained_on", None) or TrainingSamples()
        by_position = before.by_position or split.drawn == "position"
        model.trained_on = TrainingSamples(before.digests | digests, by_position)


def identities(*splits: Split) -> list[Identity]:
    """Of every sample. One error names all the files that cannot be read."""
    samples = [(split, index) for split in splits for index in range(len(split))]
    return list(read_each(samples, lambda x: x[0]._identity(x[1]), "Samples"))


def check_framing(model: object, split: Split) -> None:
    """Refuse recordings that were gathered or framed otherwise than the model's."""
    own, given = preprocessing_of(model), split.preprocessing
    if not (isinstance(own, EventPreprocessing) and isinstance(given, EventPreprocessing)):
        return
    for name in ("sensor_size", "encoding", "split_by", "cut_out", "frame_ms", "input_ms"):
        if getattr(own, name) != getattr(given, name):
            raise ValueError(
                f"the model's recordings had {name} = {getattr(own, name)!r}, but these have "
                f"{getattr(given, name)!r}; pass preprocessing=model.preprocessing to load_split"
            )
