"""What each depth of a stock or tapered model does. Every function leaves the model as it found it."""

from .ablation import ResidualScales, fit_residual_scales, mlp_slack
from .callback import InformationCallback
from .command import Analysis, analyze
from .examples import Example, read_examples
from .exits import ExitScores, exit_scores, probe_accuracy
from .information import Profile, predictive_information, profile
from .mixing import dwa_weights, novelty, signal_attention
from .profiles import decoding_profile, incremental_gain, information_profile
from .states import States, collect_states

__all__ = [
    "Analysis",
    "Example",
    "ExitScores",
    "InformationCallback",
    "Profile",
    "ResidualScales",
    "States",
    "analyze",
    "collect_states",
    "decoding_profile",
    "dwa_weights",
    "exit_scores",
    "fit_residual_scales",
    "incremental_gain",
    "information_profile",
    "mlp_slack",
    "novelty",
    "predictive_information",
    "probe_accuracy",
    "profile",
    "read_examples",
    "signal_attention",
]
