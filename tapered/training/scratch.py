"""What training from scratch starts from: a recipe, and a vocabulary."""

import warnings
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ..aliases import Config
from ..data import Data, DataLike
from ..errors import TaperedError

_END = "<|endoftext|>"


def pop_recipe(config: Config) -> dict[str, Any]:
    """A recipe is a config file whose `recipe` entry holds options of `train`."""
    recipe = config.__dict__.pop("recipe", {})
    if not isinstance(recipe, dict):
        raise TaperedError('The config\'s recipe is not a set of options. Write it as {"learning_rate": 0.001}.')
    return recipe


def train_tokenizer(data: DataLike, vocab_size: int) -> PreTrainedTokenizerFast:
    """A byte-level BPE of at most `vocab_size` tokens."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if vocab_size <= len(alphabet):
        raise TaperedError(f"vocab_size is {vocab_size}, too few for every byte. Raise it, or give --tokenizer.")
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator((text for document in Data.of(data).documents(None) for text in document), trainer)
    if (found := backend.get_vocab_size()) < vocab_size:
        warnings.warn(
            f"The text gives only {found} of {vocab_size} tokens. Use more, or lower vocab_size.", stacklevel=1
        )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_END, eos_token=_END, pad_token=_END)


def adopt_special_tokens(config: Config, tokenizer: PreTrainedTokenizerFast) -> None:
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    # An embedding at the padding index never trains, so the end token must not double as it.
    config.pad_token_id = None if tokenizer.pad_token_id == tokenizer.eos_token_id else tokenizer.pad_token_id
