"""A PEFT adapter as a source. Its model is its base with the adapter merged in."""

import os
import re
from functools import cached_property

import torch
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel

from ..configuration.counting import empty_model
from ..errors import TaperedError, first_line, require
from ..families.configs import text_part
from ..families.lookup import as_tapered_config
from ..global_effects import quiet
from ..surgery.rebuilding import unshare_weights
from .contents import ADAPTER_CONFIG, WEIGHT_ENTRIES
from .repository import HUB_NAME, Repository, read_json

_WEIGHTS = r"adapter_model\.(safetensors|bin)"
_PROBE_TOKENS = 8
_MOST_RELATIVE_ERROR = {torch.float32: 1e-3}  # of the logits, from merging
_MOST_ROUNDING_ERROR = 0.1  # the same in 16 bits


def is_adapter(files: Repository) -> bool:
    """With a model's own weights beside it, it is unclear which is meant, and loading refuses the folder."""
    names = files.names()
    return ADAPTER_CONFIG in names and not any(entry in names for entry in WEIGHT_ENTRIES)


class Adapter:
    """Making one checks its config, and finds its base."""

    def __init__(self, files: Repository) -> None:
        self.files = files
        self.peft = require("peft", extra="lora")
        self.fields = read_json(files.fetch(re.escape(ADAPTER_CONFIG), decisive=())[ADAPTER_CONFIG])
        if self.fields.get("task_type") not in (None, "CAUSAL_LM"):
            raise TaperedError(f"{files} is an adapter for {self.fields['task_type']}. Give one for CAUSAL_LM.")
        if self.fields.get("num_virtual_tokens"):
            raise TaperedError(f"{files} is a learned prompt, which no weights can hold. Use an adapter such as LoRA.")
        name = self.fields.get("base_model_name_or_path")
        if not isinstance(name, str) or not (os.path.exists(name) or re.fullmatch(HUB_NAME, name)):
            raise TaperedError(self._no_base(f"There is no folder {name!r:.200}."))
        try:
            self.base = Repository(name, None if os.path.exists(name) else self.fields.get("revision"))
        except TaperedError as error:
            raise TaperedError(self._no_base(str(error))) from error

    def _no_base(self, cause: str) -> str:
        fix = f"Or correct base_model_name_or_path in {ADAPTER_CONFIG}."
        return f"Cannot find the base model of the adapter {self.files}. {cause} {fix}"

    @cached_property
    def _weights(self) -> dict[str, torch.Tensor]:
        if not self.files.fetch(_WEIGHTS, decisive=()):
            raise TaperedError(f"The weights of the adapter {self.files} are missing. Download or save it again.")
        try:
            return self.peft.load_peft_weights(str(self.files.folder), device="cpu")
        except (SafetensorError, OSError, RuntimeError, EOFError) as error:
            raise TaperedError(
                f"The weights of {self.files} are damaged: {first_line(error)} Save it again."
            ) from error

    def adapt_config(self, config: PreTrainedConfig) -> None:
        """An adapter may bring more tokens, or change one of two tied matrices and not the other."""
        text = text_part(config)
        model = empty_model(as_tapered_config(config))
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in ends]
        saved_whole = self.fields.get("modules_to_save") or ()
        for key, weight in self._weights.items():
            parts = key.split(".")
            if not set(names) & set(parts):
                continue
            is_low_rank = any(part.startswith("lora_") for part in parts)
            if parts[-1] == "weight" and not is_low_rank and weight.ndim == 2:
                text.vocab_size = len(weight)
            if is_low_rank or set(saved_whole) & set(parts):
                config.tie_word_embeddings = False
                text.tie_word_embeddings = False

    def merged_into(self, model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
        """`model` is the base as it was saved, and `config` is its config after `adapt_config`."""
        unshare_weights(model)
        text = text_part(config)
        with quiet():
            if text.vocab_size != text_part(model.config).vocab_size:
                model.resize_token_embeddings(text.vocab_size, mean_resizing=False)
            if model.config.tie_word_embeddings and not config.tie_word_embeddings:
                _untie(model)
            return merged(self._applied_to(model), str(self.files))

    def _applied_to(self, model: PreTrainedModel) -> PreTrainedModel:
        problem = f"The adapter {self.files} does not fit its base {self.base}"
        fix = f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
        try:
            adapted = self.peft.PeftModel(model, self.peft.PeftConfig.from_pretrained(str(self.files.folder)))
            loaded = adapted.load_adapter(str(self.files.folder), "default", torch_device="cpu")
        except (ValueError, TypeError, RuntimeError, KeyError) as error:
            raise TaperedError(f"{problem}: {first_line(error)} {fix}") from error
        misfits = [*loaded.missing_keys, *loaded.unexpected_keys]  # PEFT itself passes over these
        if misfits:
            raise TaperedError(f"{problem}: only one of them has {min(misfits)}. {fix}")
        return adapted


@torch.no_grad()
def merged(adapted: PreTrainedModel, name: str) -> PreTrainedModel:
    """The plain model that computes what a PEFT model does. That one is used up."""
    ids = torch.arange(_PROBE_TOKENS, device=adapted.device)[None]
    before = adapted.eval()(input_ids=ids).logits.float()
    try:
        model = adapted.merge_and_unload()
    except (NotImplementedError, ValueError, AttributeError) as error:
        raise TaperedError(f"The adapter {name} cannot be merged: {first_line(error)} Use one such as LoRA.") from error
    error_share = (model(input_ids=ids).logits.float() - before).norm() / before.norm()
    if not error_share <= _MOST_RELATIVE_ERROR.get(model.dtype, _MOST_ROUNDING_ERROR):
        raise TaperedError(
            f"Merging the adapter {name} changes its outputs. Merge and check it yourself, and give that."
        )
    return model


def _untie(model: PreTrainedModel) -> None:
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model.config.tie_word_embeddings = False
    text_part(model.config).tie_word_embeddings = False
