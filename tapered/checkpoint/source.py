"""The checkpoint that a command starts from."""

import tempfile
from functools import cached_property
from pathlib import Path

import torch
from transformers import PreTrainedModel

from ..aliases import Model, Name, Tokenizer
from ..configuration.counting import empty_model, expert_layers
from ..configuration.tapering import as_tapered_config
from ..errors import TaperedError, first_line
from ..families.lookup import is_multimodal, text_part
from ..surgery.rebuilding import within
from .contents import CONFIG, HISTORY
from .history import Step, read_history
from .loading import as_tapered_model, has_tokenizer, load_as_saved, load_tokenizer, passed_over, read_config
from .origin import Origin
from .repository import Repository


class Source:
    """Making one reads and checks the config. Every other part is read when it is first needed, and only once.

    With `whole`, as for a command that writes a checkpoint, a tensor that the model does not use is an error.
    """

    scratch: Path | None = None  # where a mixture's experts may be stacked, if not among the temporary files
    left_out: str | None = None

    def __init__(
        self,
        name: Name,
        dtype: torch.dtype | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        whole: bool = False,
        may_be_quantised: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        self.name, self.dtype, self.whole = name, dtype, whole
        self.files = Repository(name, revision, subfolder)
        self._saved_config = read_config(self.files, may_be_quantised, trust_remote_code)
        self.config = as_tapered_config(self._saved_config)
        try:
            empty_model(self.config)
        except (
            KeyError,
            ValueError,
            TypeError,
            RuntimeError,
            ArithmeticError,
        ) as error:  # a layer checks its own fields
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise TaperedError(f"The config of {self.files} builds no model. {cause} Correct {CONFIG}.") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.files, self._saved_config)

    def find_tokenizer(self) -> Tokenizer | None:
        return self.tokenizer if has_tokenizer(self.files) else None

    @cached_property
    def origin(self) -> Origin:
        return Origin.of(self.files)

    def recorded_steps(self) -> list[Step]:
        """For a command that only reads, and so needs no licence."""
        return [step for path in self.files.fetch(HISTORY, decisive=()).values() for step in read_history(path)]

    def earlier_steps(self) -> list[Step]:
        """The history of the weights, once those are fetched."""
        return self.origin.steps_to(self.files.folder, hasattr(text_part(self._saved_config), "widths"))

    @property
    def is_multimodal(self) -> bool:
        return is_multimodal(self._saved_config)

    @cached_property
    def model(self) -> Model:
        """Of a multimodal model, the text decoder."""
        if is_stacked := self.whole and bool(expert_layers(self.config)):
            self._stacks = tempfile.TemporaryDirectory(prefix=".tapered-", dir=self.scratch, ignore_cleanup_errors=True)
        stacks = Path(self._stacks.name) if is_stacked else None
        loaded = load_as_saved(self.files, self.dtype, self._saved_config, self.whole, stacks)
        self.left_out = passed_over(loaded, self.files) if self.whole else None
        self._around = loaded if self.is_multimodal else None
        return as_tapered_model(loaded)

    def completed(self, model: Model) -> PreTrainedModel:
        """A model that was made of `self.model`, inside the towers that the source has."""
        return model if self._around is None else within(self._around, model)
