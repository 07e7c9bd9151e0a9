"""The information profile over training."""

from collections.abc import Sequence

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState

from ..errors import check_count
from .examples import Example
from .profiles import information_profile
from .states import collect_states


class InformationCallback(TrainerCallback):
    """Logs the profile at the start and every `every` steps, to whatever trackers the trainer reports to::

        trainer.add_callback(InformationCallback(trainer, examples, every=100))

    It takes the trainer because only `Trainer.log` reaches those trackers. A ridge of 0 means that there is none.
    """

    def __init__(self, trainer: Trainer, examples: Sequence[Example], every: int = 100, readout: str = "raw") -> None:
        self.trainer = trainer
        self.examples = examples
        self.readout = readout
        self.every = check_count("every", every)

    def on_train_begin(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == 0:
            self._log(control)

    def on_step_end(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step % self.every == 0 or state.global_step == state.max_steps:
            self._log(control)

    def _log(self, control: TrainerControl) -> None:
        model = self.trainer.model
        profile = information_profile(model, collect_states(model, self.examples), self.readout)
        logs: dict[str, float] = {"information/ridge": profile.ridge or 0}
        for depth, (value, shuffled) in enumerate(zip(profile.information, profile.shuffled, strict=True), 1):
            logs |= {f"information/depth_{depth}": value, f"shuffled_information/depth_{depth}": shuffled}
        should_log = control.should_log  # logging clears the flag, which would swallow this step's loss
        self.trainer.log(logs)
        control.should_log = should_log
