"""What training from scratch starts from: a recipe, and a vocabulary."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ..aliases import Config
from ..data import Data, DataLike
from ..data.tokens import token_limit
from ..errors import TaperedError

_END = "<|endoftext|>"


def pop_recipe(config: Config) -> dict[str, Any]:
    """A recipe is a config file whose `recipe` entry holds options of `train`."""
    recipe = config.__dict__.pop("recipe", {})
    if not isinstance(recipe, dict):
        raise TaperedError('The config\'s recipe is not a set of options. Write it as {"learning_rate": 0.001}.')
    return recipe


def train_tokenizer(data: DataLike, vocab_size: int) -> PreTrainedTokenizerFast:
    """A byte-level BPE of at most `vocab_size` tokens, from the text that the model will train on."""
    if vocab_size <= len(pre_tokenizers.ByteLevel.alphabet()):
        raise TaperedError(f"vocab_size is {vocab_size}, too few for every byte. Raise it, or give --tokenizer.")
    data = Data.of(data)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    # Where a limit in tokens falls depends on the tokenizer. So a first one learns from that many words, and finds it.
    backend = _learn(_texts(data, lambda text: [end for _, (_, end) in words.pre_tokenize_str(text)]), vocab_size)
    if data.max_tokens is not None:
        first = backend
        backend = _learn(_texts(data, lambda text: [end for _, end in first.encode(text).offsets]), vocab_size)
    if (found := backend.get_vocab_size()) < vocab_size:
        warnings.warn(
            f"The text gives only {found} of {vocab_size} tokens. Use more, or lower vocab_size.", stacklevel=1
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_END, eos_token=_END, pad_token=_END)


def _texts(data: Data, token_ends: Callable[[str], list[int]]) -> Iterator[str]:
    """The text up to `max_tokens`, given where each token of a text ends."""
    left = token_limit(data)
    for text in itertools.chain.from_iterable(data.documents(None)):
        ends = [] if data.max_tokens is None else token_ends(text)
        if len(ends) >= left:
            yield text[: ends[left - 1]]
            return
        left -= len(ends)
        yield text


def _learn(texts: Iterator[str], vocab_size: int) -> Tokenizer:
    backend = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=sys.stdout.isatty()
    )
    backend.train_from_iterator(texts, trainer)
    return backend


def adopt_special_tokens(config: Config, tokenizer: PreTrainedTokenizerFast) -> None:
    config.bos_token_id = tokenizer.bos_token_id
    config.eos_token_id = tokenizer.eos_token_id
    # An embedding at the padding index never trains, so the end token must not double as it.
    config.pad_token_id = None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id
