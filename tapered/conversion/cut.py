"""A model on its way from the source to the result, and the folder in which it waits between rounds."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from ..aliases import Config, Model
from ..checkpoint.loading import load_model
from ..checkpoint.output import remove
from ..checkpoint.saving import save_weights
from ..configuration.model_shape import ModelShape
from ..surgery.rebuilding import load_weights
from .cutting.narrowing import Projection
from .healing.training import trained_folder

_SOURCES = "sources.json"


@dataclass(frozen=True)
class Cut:
    """A model that was made from the source, and for each of its layers the index of the source's."""

    model: Model
    sources: list[int]
    projection: Projection | None = None  # if its hidden size is not the source's

    @classmethod
    def whole(cls, source: Model) -> "Cut":
        return cls(source, list(range(source.config.num_hidden_layers)))

    @classmethod
    def saved_in(cls, folder: Path, healed: bool, like: Model) -> "Cut":
        """The model of a round, before or after its healing, with the name and generation config of `like`."""
        model = load_model(trained_folder(folder) if healed else folder)
        model.name_or_path = like.name_or_path
        model.generation_config = copy.deepcopy(like.generation_config)
        return cls(model, json.loads((folder / _SOURCES).read_text()), Projection.saved_in(folder))

    def save(self, folder: Path) -> None:
        """`folder` appears only when it is whole."""
        saving = folder.with_name("saving")
        remove(saving)
        save_weights(self.model, saving)
        (saving / _SOURCES).write_text(json.dumps(self.sources))
        if self.projection is not None:
            self.projection.save(saving)
        saving.rename(folder)

    def config_from(self, unshaped: Config) -> Config:
        """The source's config with this model's shape. Trainer has changed other fields of the model's own."""
        return ModelShape.of(self.model.config, self.sources).config(unshaped)

    def in_dtype(self, dtype: torch.dtype) -> Model:
        model = self.model
        if model.dtype == dtype:
            return model
        # Not `to`, which would also round RoPE's frequencies, and the parts that a family keeps in float32.
        return load_weights(type(model), copy.deepcopy(model.config), model.state_dict(), model, dtype)
