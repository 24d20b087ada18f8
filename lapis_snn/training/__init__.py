"""Training and scoring classifiers."""

from lapis_snn.training.distillation import distill
from lapis_snn.training.evaluation import Score, evaluate, evaluate_stream
from lapis_snn.training.loop import train
from lapis_snn.training.recipes import RECIPES, Recipe
from lapis_snn.training.stream_scores import StreamScore

__all__ = [
    "RECIPES",
    "Recipe",
    "Score",
    "StreamScore",
    "distill",
    "evaluate",
    "evaluate_stream",
    "train",
]
