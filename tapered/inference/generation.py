"""`tapered generate`."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TextStreamer

from ..aliases import Name, Tokenizer
from ..checkpoint.card import task_rows
from ..checkpoint.loading import chosen_depth
from ..checkpoint.source import Source
from ..data.tokens import check_vocabulary
from ..devices import pick_device, pick_dtype
from ..errors import TaperedError, check_count, check_positive


@dataclass(frozen=True)
class Generation:
    """The new text alone, and what it took."""

    text: str
    tokens: int
    seconds: float
    depth: int

    def speed(self) -> str:
        rate = self.tokens / self.seconds
        return f"{self.tokens} tokens in {self.seconds:.2f} s at depth {self.depth}: {rate:.1f} tokens a second"


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Tokenizer, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(text)


def generate(
    name: Name,
    prompt: str,
    *,
    depth: int | None = None,
    draft_depth: int | None = None,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    raw: bool = False,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    on_text: Callable[[str], None] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
) -> Generation:
    """Continue `prompt`, or answer it if the tokenizer has a chat template and `raw` is off.

    Args:
        name: A Hub name or a folder. `revision` and `subfolder` are as in `from_pretrained`.
        trust_remote_code: Run the code that the checkpoint carries, which only a registered family needs.
        depth: The layers to run. With `draft_depth`, that exit drafts and full depth verifies.
        max_new_tokens: The most to write, at `temperature` (0 is greedy) and from `seed`.
        device: The default is a GPU if there is one, where `dtype` is by default the checkpoint's.
        on_text: Gets each piece of text as it is ready.
    """
    source = Source(name, None, revision, subfolder, trust_remote_code=trust_remote_code)
    config, tokenizer = source.config, source.tokenizer
    depth = chosen_depth(config, depth)
    settings: dict[str, Any] = {"exit_depth": depth}
    if draft_depth is not None:
        if config.model_type.endswith(("jamba", "rwkv")):
            raise TaperedError("transformers cannot roll this model's state back after a draft. Drop --draft-depth.")
        if not config.family.has_cache:
            raise TaperedError("This model has no cache, which drafting needs. Drop --draft-depth.")
        if depth < config.num_hidden_layers:
            raise TaperedError(f"Drafts are verified at full depth. Give --depth {config.num_hidden_layers}, or none.")
        settings["assistant_early_exit"] = check_count("draft_depth", draft_depth, high=depth - 1)
    if temperature == 0:
        settings["do_sample"] = False
    elif temperature is not None:
        settings |= {"do_sample": True, "temperature": check_positive("temperature, unless it is 0,", temperature)}
    ids = _prompt_ids(tokenizer, prompt, raw)
    check_vocabulary(ids, config.vocab_size)
    if tokenizer.chat_template and not raw and (task := task_rows(source.recorded_steps())) and not task["is_chat"]:
        warnings.warn("This model learned its task without the chat template. To match, give --raw.", stacklevel=2)
    room = config.max_position_embeddings - len(ids)
    if room < 1:
        raise TaperedError(f"The prompt has {len(ids)} tokens, which fills the model's positions. Shorten it.")
    settings["max_new_tokens"] = min(check_count("max_new_tokens", max_new_tokens), room)
    if room < max_new_tokens:
        warnings.warn(f"The model's positions leave room for only {room} new tokens.", stacklevel=2)
    torch.manual_seed(check_count("seed", seed, low=0, high=2**32 - 1))

    place = pick_device(device)
    source.dtype = pick_dtype(dtype, torch.float32 if place.type == "cpu" else config.dtype)
    model = source.model.to(place)
    model.generation_config.max_length = None
    if model.generation_config.pad_token_id is None:
        settings["pad_token_id"] = tokenizer.eos_token_id
    inputs, started = torch.tensor([ids], device=place), time.perf_counter()
    streamer = on_text and _Streamer(tokenizer, on_text)
    new = model.generate(inputs, attention_mask=torch.ones_like(inputs), streamer=streamer, **settings)[0, len(ids) :]
    return Generation(tokenizer.decode(new, skip_special_tokens=True), len(new), time.perf_counter() - started, depth)


def _prompt_ids(tokenizer: Tokenizer, prompt: str, raw: bool) -> list[int]:
    if prompt != prompt.encode(errors="ignore").decode():
        raise TaperedError("The prompt is not UTF-8 text. Check your terminal's encoding.")
    if tokenizer.chat_template and not raw:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    if ids := tokenizer(prompt).input_ids:
        return ids
    if tokenizer.bos_token_id is None:
        raise TaperedError("The prompt is empty, and the model has no token to start from. Give some text.")
    return [tokenizer.bos_token_id]
