"""Training with the stock Trainer."""

from .command import TrainingReport, train
from .trainers import TaperedTrainer, TelescopicTrainerMixin

__all__ = ["TaperedTrainer", "TelescopicTrainerMixin", "TrainingReport", "train"]
