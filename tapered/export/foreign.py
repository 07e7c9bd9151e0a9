"""A folder in a runtime's own layout, which transformers does not load."""

import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file
from transformers import PreTrainedConfig

from ..aliases import Model
from ..checkpoint.card import fenced
from ..checkpoint.contents import CONFIG
from ..checkpoint.history import Step
from ..checkpoint.output import SHARD_SIZE
from ..checkpoint.saving import Writer, refuse_differences, same_bits, writing
from .layouts import Tensors
from .portable import make_tokenizer_portable, older_fields


@dataclass(frozen=True)
class Foreign:
    config: dict[str, Any]
    tensors: Tensors
    note: str
    command: str  # that serves it, with {} for the folder
    code: str | None = None  # the file of shipped/ that it needs

    def write(self, model: Model, writer: Writer, folder: Path, step: Step) -> None:
        folder.mkdir()
        described = PreTrainedConfig(num_hidden_layers=model.config.num_hidden_layers)
        described.model_type = self.config["model_type"]
        notes = writer.add_tokenizer(folder, described) + make_tokenizer_portable(folder)
        named = {"tokenizer_class": described.tokenizer_class} if hasattr(described, "tokenizer_class") else {}
        (folder / CONFIG).write_text(json.dumps(self.config | named, indent=2) + "\n", encoding="utf-8")
        writer.add_generation_config(folder, model.generation_config)
        if self.code:
            shutil.copyfile(Path(__file__).with_name("shipped") / self.code, folder / self.code)
        with writing(folder, self.tensors.values()):
            save_torch_state_dict(self.tensors, folder, max_shard_size=SHARD_SIZE)
        self._check(folder)
        step.figures["parameters_after"] = sum(tensor.numel() for tensor in self.tensors.values())
        use = fenced(self.command.format("MODEL"), "bash")
        writer.add_papers(folder, described, replace(step, notes=step.notes + notes), use)

    def _check(self, folder: Path) -> None:
        saved = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
        differing = (
            name for name, tensor in self.tensors.items() if name not in saved or not same_bits(tensor, saved[name])
        )
        refuse_differences(list(differing))


def stock_fields(model: Model) -> dict[str, Any]:
    """The stock config with the widest MLP's width, as its file has it."""
    config = model.config.to_stock()
    config.dtype = model.dtype
    return json.loads(config.to_json_string()) | older_fields(config)
