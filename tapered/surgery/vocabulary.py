"""Tokens as units: a BPE tokenizer and a model that keep only some, numbered afresh in the same order."""

import copy
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel

from ..aliases import Config, Model
from ..configuration.counting import empty_model, total_parameters
from ..errors import TaperedError
from .rebuilding import load_weights

# The fields of a config, or of a generation config, that hold tokens: one, a list, or a list of lists.
TOKEN_FIELDS = re.compile(r"\w*_token_id|\w*suppress_tokens|bad_words_ids|force_words_ids|sequence_bias")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    """The tokens of a BPE tokenizer. `spec` is what its `tokenizer.json` holds, which is edited here as data."""

    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec = spec
        model = spec["model"]
        self.is_byte_level = "ByteLevel" in str(spec.get("pre_tokenizer"))
        has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if "merges" not in model or has_affixes or not (self.is_byte_level or model.get("byte_fallback")):
            raise TaperedError(
                "This tokenizer cannot be trimmed: only BPE over bytes, or with bytes to fall back on, can still "
                "encode any text afterwards."
            )
        self.ids: dict[str, int] = model["vocab"]
        self.texts = {index: text for text, index in self.ids.items()}
        self.merges = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
        self.ranks: dict[tuple[str, ...], int] = {}
        for rank, pair in enumerate(self.merges):
            self.ranks.setdefault(pair, rank)

    def required(self) -> set[int]:
        """The added tokens, and those that spell any text."""
        if self.is_byte_level:
            letters = ByteLevel.alphabet()
        else:
            letters = ["▁", *map(chr, range(33, 127)), *filter(_BYTE_TOKEN.fullmatch, self.ids)]
        letters.append(self.spec["model"].get("unk_token"))
        added = {token["id"] for token in self.spec["added_tokens"]}
        return added | {self.ids[letter] for letter in letters if letter in self.ids}

    def with_parts(self, token: int) -> set[int]:
        """The token, and all that BPE merges on the way to it. With those, text that had the token still gets it."""
        pieces = list(self.texts.get(token, ""))
        met = set(pieces)
        while len(pieces) > 1:
            pairs = itertools.pairwise(pieces)
            known = [(self.ranks[pair], index) for index, pair in enumerate(pairs) if pair in self.ranks]
            if not known:
                break
            _, index = min(known)
            pieces[index : index + 2] = [pieces[index] + pieces[index + 1]]
            met.add(pieces[index])
        return {token} | {self.ids[piece] for piece in met if piece in self.ids}

    def choose(self, kept: set[int], wanted: Iterable[int], count: int) -> set[int]:
        """`kept`, and as many of `wanted`, in order and with their parts, as leave at most `count` tokens."""
        chosen = set(kept)
        for token in wanted:
            if len(chosen) >= count:
                break
            if token not in chosen:
                missing = self.with_parts(token) - chosen
                if len(chosen) + len(missing) <= count:
                    chosen |= missing
        return chosen

    def trimmed(self, new_ids: Mapping[int, int]) -> dict[str, Any]:
        """The spec with only these tokens, and the merges whose parts and result remain."""
        vocab = {text: new_ids[index] for text, index in self.ids.items() if index in new_ids}
        merges = []
        for written, (left, right) in zip(self.spec["model"]["merges"], self.merges, strict=True):
            if left in vocab and right in vocab and left + right in vocab:
                merges.append(written)
        spec = copy.deepcopy({name: part for name, part in self.spec.items() if name != "model"})
        spec["model"] = self.spec["model"] | {"vocab": vocab, "merges": merges}
        for token in spec["added_tokens"]:
            token["id"] = new_ids[token["id"]]
        if spec.get("padding"):
            spec["padding"]["pad_id"] = new_ids[spec["padding"]["pad_id"]]
        _renumber_post_processor(spec.get("post_processor") or {}, new_ids)
        return spec


def _renumber_post_processor(processor: dict[str, Any], new_ids: Mapping[int, int]) -> None:
    for inner in processor.get("processors", ()):
        _renumber_post_processor(inner, new_ids)
    for entry in processor.get("special_tokens", {}).values():
        entry["ids"] = [new_ids[index] for index in entry["ids"]]
    for role in ("sep", "cls"):
        if role in processor:
            text, index = processor[role]
            processor[role] = [text, new_ids[index]]


def token_price(config: Config) -> int:
    """The parameters that go with one token."""
    larger = copy.deepcopy(config)
    larger.vocab_size += 1
    return total_parameters(larger) - total_parameters(config)


def tokens_named_in(settings: Any, vocab_size: int) -> set[int]:
    """The tokens that a config or a generation config refers to."""
    found: set[int] = set()
    for name, value in vars(settings).items():
        if TOKEN_FIELDS.fullmatch(name):
            found.update(_tokens_in(value))
    return {token for token in found if 0 <= token < vocab_size}


def _tokens_in(value: Any) -> list[int]:
    if isinstance(value, list | tuple):
        return [token for item in value for token in _tokens_in(item)]
    return [value] if type(value) is int else []


def _renumbered(value: Any, new_ids: Mapping[int, int]) -> Any:
    if isinstance(value, list | tuple):
        return [_renumbered(item, new_ids) for item in value]
    return new_ids.get(value, value) if type(value) is int else value


def with_tokens(model: Model, kept: Sequence[int]) -> Model:
    """A model with only these tokens, in this order. It shares the storage of the weights that do not go by token."""
    config = copy.deepcopy(model.config)
    config.vocab_size = len(kept)
    generation_config = copy.deepcopy(model.generation_config)
    new_ids = {old: new for new, old in enumerate(kept)}
    for settings in (config, generation_config):
        for name, value in list(vars(settings).items()):
            if TOKEN_FIELDS.fullmatch(name):
                setattr(settings, name, _renumbered(value, new_ids))

    weights = model.state_dict()
    for name, blank in empty_model(config).state_dict().items():
        if blank.shape != weights[name].shape:
            weights[name] = weights[name][torch.tensor(kept)]
    trimmed = load_weights(type(model), config, weights, like=model)
    trimmed.generation_config = generation_config
    return trimmed
