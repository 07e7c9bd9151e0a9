"""A tokenizer in GGUF's terms. llama.cpp splits text by rules built into it, so the file can only name one."""

import json
import re
from collections.abc import Sequence
from typing import Any

from ..aliases import Tokenizer
from ..errors import TaperedError, require

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# From the steps of a byte-level pre-tokenizer to llama.cpp's name for them.
_SPLITTING_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS % r"\p{N}{1,3}",): "llama-bpe",
    (_WORDS % r"\p{N}",): "qwen2",
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_UNKNOWN = "llama.cpp has no rule that splits text as this tokenizer does. Use --format transformers."


def add_vocabulary(writer: Any, tokenizer: Tokenizer, vocab_size: int, stops: Sequence[int] = ()) -> None:
    """`stops` are the tokens at which transformers stops, if they are not just the tokenizer's end token."""
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model = spec["model"]
    if model["type"] != "BPE":
        raise TaperedError(_UNKNOWN)
    added = tokenizer.added_tokens_decoder
    # Gemma 3's small models have the token for a picture, and no embedding for it.
    if any(index not in added or not added[index].special for index in range(vocab_size, len(tokenizer))):
        raise TaperedError(
            f"The tokenizer has {len(tokenizer)} tokens, and the model {vocab_size}. Use the model's own."
        )
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(vocab_size)]

    if model["byte_fallback"]:
        # llama.cpp's SentencePiece joins the pair whose result scores highest, so a score is a merge's rank.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(model["merges"]))) for token in tokens])
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_rule(spec))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    if model["byte_fallback"]:  # llama.cpp prints an added token as it is, and Gemma's runs of spaces are such tokens
        tokens = [t.replace("▁", " ") if i in added and not added[i].special else t for i, t in enumerate(tokens)]
    writer.add_token_list(tokens)
    writer.add_token_types([_kind(by_id.get(i), added.get(i), model["byte_fallback"]) for i in range(vocab_size)])

    for role in ("bos", "unk", "pad"):
        if (index := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    _add_stops(writer, list(dict.fromkeys(stops)) or [tokenizer.eos_token_id], tokenizer.eos_token_id)
    sample = tokenizer("a").input_ids
    writer.add_add_bos_token(sample[0] == tokenizer.bos_token_id)
    writer.add_add_eos_token(sample[-1] == tokenizer.eos_token_id)
    if isinstance(template := tokenizer.chat_template, dict):
        template = [{"name": name, "template": text} for name, text in template.items()]
    if template:
        writer.add_chat_template(template)


def _add_stops(writer: Any, stops: list[int], end: int | None) -> None:
    """The format has no list. It has some roles, at each of which llama.cpp stops."""
    if len(stops) > len(_STOP_ROLES):
        fix = "Shorten eos_token_id in generation_config.json."
        raise TaperedError(f"This model has {len(stops)} end tokens, and GGUF has room for {len(_STOP_ROLES)}. {fix}")
    # The first is also the template's `eos_token`.
    for role, token in zip(_STOP_ROLES, sorted(stops, key=lambda token: token != end), strict=False):
        if token is not None:
            writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)


def _splitting_rule(spec: dict[str, Any]) -> str:
    splitter, steps = spec["pre_tokenizer"] or {"type": None}, []
    for step in splitter.get("pretokenizers", [splitter]):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            raise TaperedError(_UNKNOWN)
        if step.get("use_regex", True):
            steps.append(step["pattern"].get("Regex") if step["type"] == "Split" else step["type"])
    normalizer = spec["normalizer"] or {}
    changes_text = normalizer.get("type") not in (None, "NFC") and normalizer.get("normalizers") != []
    if changes_text or tuple(steps) not in _SPLITTING_RULES:
        raise TaperedError(_UNKNOWN)
    return _SPLITTING_RULES[tuple(steps)]


def _kind(token: str | None, added: Any, has_byte_tokens: bool) -> int:
    kinds = require("gguf", extra="gguf").TokenType
    if token is None:
        return kinds.UNUSED
    if has_byte_tokens and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return kinds.BYTE
    if added is not None:
        return kinds.CONTROL if added.special else kinds.USER_DEFINED
    return kinds.NORMAL
