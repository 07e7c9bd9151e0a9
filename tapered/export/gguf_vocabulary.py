"""A tokenizer in GGUF's terms. llama.cpp splits text by rules built into it, so the file can only name one."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from ..aliases import Tokenizer
from ..data.encoding import RowEncoder
from ..data.template_options import reads
from ..errors import TaperedError, require
from .gguf_checking import SAMPLE_CHAT, adds_space_after_special, chat_opening

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SIGN = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _by_words(digits: str) -> str:
    return rf"{_ENDINGS}|{_SIGN}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_letter_case(ending: str, digits: str) -> str:
    words = f"{_SIGN}{_UPPER}*{_LOWER}+{ending}|{_SIGN}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# From the steps of a byte-level pre-tokenizer to llama.cpp's name for them.
_SPLITTING_RULES = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_by_words(r"\p{N}{1,3}"),): "llama-bpe",
    (_by_words(r"\p{N}"),): "qwen2",
    (_by_letter_case(f"{_ENDINGS}?", r"\p{N}{1,3}"),): "gpt-4o",
    (_by_letter_case("", r"\p{N}"),): "tekken",
}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")
_GIVEN_BY_LLAMA_CPP = ("date_string", "datetime")  # to every template. transformers leaves them undefined
_UNKNOWN = "llama.cpp has no rule that splits text as this tokenizer does. Use --format transformers."


def add_vocabulary(
    writer: Any,
    tokenizer: Tokenizer,
    vocab_size: int,
    stops: Sequence[int] = (),
    for_chat: bool = False,
    shown: Collection[str] = (),
) -> None:
    """Write the tokenizer and its chat template.

    Args:
        stops: The tokens at which transformers stops, if they are not just the tokenizer's end token.
        for_chat: llama.cpp opens a chat and a plain prompt in one way. Where transformers does not, suit the chat.
        shown: Special tokens that are part of answers, such as labels. llama.cpp would leave them out of its text.
    """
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
        _add_sentencepiece(writer, tokenizer, model["merges"], tokens, for_chat)
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_splitting_rule(spec))
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
        writer.add_token_list(tokens)
    kinds = [_kind(by_id.get(index), added.get(index), model["byte_fallback"], shown) for index in range(vocab_size)]
    writer.add_token_types(kinds)
    writer.add_name(_name_for(tokenizer))

    for role in ("bos", "unk", "pad"):
        index = getattr(tokenizer, f"{role}_token_id")
        if index is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    _add_stops(writer, list(dict.fromkeys(stops)) or [tokenizer.eos_token_id], tokenizer.eos_token_id)
    writer.add_add_bos_token(starts_with_bos(tokenizer, for_chat))
    writer.add_add_eos_token(False)  # it would end every prompt
    if tokenizer.chat_template:
        _add_template(writer, tokenizer, for_chat)


def starts_with_bos(tokenizer: Tokenizer, for_chat: bool) -> bool:
    """Whether llama.cpp is to put a BOS token before every prompt."""
    encoder = RowEncoder(tokenizer, limit=1)
    opens_text = encoder.opening_tokens == [tokenizer.bos_token_id]
    if not for_chat:
        return opens_text
    return opens_text and encoder.prompt(SAMPLE_CHAT)[0] == tokenizer.bos_token_id


def _add_sentencepiece(writer: Any, tokenizer: Tokenizer, merges: list[Any], tokens: list[str], for_chat: bool) -> None:
    # llama.cpp joins the pair whose result scores highest, so a score is a merge's rank.
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    adds_space_at_start = tokenizer.tokenize("a")[0].startswith("▁")
    writer.add_add_space_prefix(adds_space_after_special(tokenizer) if for_chat else adds_space_at_start)

    # llama.cpp prints an added token as it is, and Gemma's runs of spaces are such tokens.
    printed = list(tokens)
    for index, entry in tokenizer.added_tokens_decoder.items():
        if not entry.special and index < len(tokens):
            printed[index] = tokens[index].replace("▁", " ")
    writer.add_token_list(printed)


def _name_for(tokenizer: Tokenizer) -> str:
    """llama.cpp changes how it splits text if the file's name for the model has "phi3" in it, and nothing else can.

    It then drops the spaces after special tokens, as Phi-3's tokenizer does, and fails if that one's tokens are absent.
    """
    drops_spaces = any(entry.rstrip for entry in tokenizer.added_tokens_decoder.values())
    vocabulary = tokenizer.get_vocab()
    return "tapered phi3" if drops_spaces and all(token in vocabulary for token in _PHI3_TOKENS) else "tapered"


def _add_template(writer: Any, tokenizer: Tokenizer, for_chat: bool) -> None:
    opening = "{{- ' ' }}" if for_chat and chat_opening(tokenizer) else ""
    for name in _GIVEN_BY_LLAMA_CPP:
        if reads(tokenizer, name):
            opening += f"{{%- set {name} = left_undefined %}}"
    template = tokenizer.chat_template
    if isinstance(template, dict):
        writer.add_chat_template([{"name": name, "template": opening + text} for name, text in template.items()])
    else:
        writer.add_chat_template(opening + template)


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
    splitter = spec["pre_tokenizer"] or {"type": None}
    steps = []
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


def _kind(token: str | None, added: Any, has_byte_tokens: bool, shown: Collection[str]) -> int:
    kinds = require("gguf", extra="gguf").TokenType
    if token is None:
        return kinds.UNUSED
    if has_byte_tokens and re.fullmatch(r"<0x[0-9A-F]{2}>", token):
        return kinds.BYTE
    if added is not None:
        return kinds.CONTROL if added.special and token not in shown else kinds.USER_DEFINED
    return kinds.NORMAL
