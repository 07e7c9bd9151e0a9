"""The step before the loop: choose the tokens to keep, and make a source and a tokenizer that have only those.

A token that just one row has is left out with those that none has. Its word is then split in the rows as a new word
will be split in use, so the model learns from such splits.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import numpy as np

from ..aliases import Config, Model, Tokenizer
from ..checkpoint.contents import TOKENIZER
from ..checkpoint.loading import load_tokenizer
from ..checkpoint.repository import Repository
from ..checkpoint.tokenizer_files import tokenizer_spec, write_trimmed
from ..configuration.model_shape import Kind
from ..errors import TaperedError
from ..surgery.vocabulary import Vocabulary, tokens_named_in, with_tokens
from .options import Options
from .sizing.budget import kinds_to_cut, named_kinds

_FEWEST_ROWS = 2
_AWKWARD_TEXT = "Zażółć gęślą jaźń, 東京 🙂 x=0.5;\n\tQuixotic  zephyrs!"


class Trimming:
    """Making one checks that the tokenizer can be trimmed. `files` are those that it was loaded from, if any."""

    def __init__(self, tokenizer: Tokenizer | None, files: Repository | None, vocab_size: int) -> None:
        if tokenizer is None:
            raise TaperedError("The vocabulary cannot be trimmed, since the model has no tokenizer.")
        self.source_tokenizer = tokenizer
        self._folder = tempfile.TemporaryDirectory()
        if files is None:
            tokenizer.save_pretrained(Path(self._folder.name, "source"))
            files = Repository(Path(self._folder.name, "source"))
        self._source_files: Mapping[str, Path] = files.fetch(TOKENIZER)
        self.vocabulary = Vocabulary(tokenizer_spec(tokenizer, self._source_files))
        # Gemma 3's tokenizer has an image token that its text models have no embedding for. It stays as it is: last.
        self._without_embedding = sorted(token for token in tokenizer.added_tokens_decoder if token >= vocab_size)
        self.required = self.vocabulary.required().difference(self._without_embedding)
        if max(self.vocabulary.texts.keys() - self._without_embedding) >= vocab_size:
            raise TaperedError(f"The vocabulary cannot be trimmed: it has tokens beyond the model's {vocab_size}.")
        self.folder = Path(self._folder.name, "trimmed")

    def trim(
        self, source: Model, counts: np.ndarray, token_count: Callable[[int], int]
    ) -> tuple[Model, Tokenizer] | None:
        """The source and its tokenizer with fewer tokens, or `None` if all may stay."""
        ids = self.choose(source, counts, token_count)
        if ids is None:
            return None
        model = with_tokens(source, ids)
        return model, self.tokenizer_with(ids, model.config)

    def choose(
        self,
        source: Model,
        counts: np.ndarray,
        token_count: Callable[[int], int],
        among: Collection[int] | None = None,
    ) -> list[int] | None:
        """The tokens that stay, or `None` if all may. They are `among` those that an earlier trimming left, if any.

        `counts` has each token's rows. `token_count` says how many tokens stay, given how many the rows have a use for.
        """
        size = source.config.vocab_size
        kept = self.required | tokens_named_in(source.config, size) | tokens_named_in(source.generation_config, size)
        available = set(self.vocabulary.texts if among is None else among).difference(self._without_embedding)

        # BPE learns the commonest tokens first, so the order of ids decides among those that the rows do not.
        by_use = np.argsort(-counts, kind="stable")
        repeated = by_use[counts[by_use] >= _FEWEST_ROWS].tolist()
        if among is not None:
            repeated = [token for token in repeated if token in available]
        useful = self.vocabulary.choose(kept, repeated, size)
        count = token_count(len(useful))
        if count >= size:
            return None if among is None else sorted(among)
        return sorted(self.vocabulary.choose(kept, [*repeated, *sorted(available)], count))

    def tokenizer_with(self, ids: list[int], config: Config) -> Tokenizer:
        """One with only these tokens, for a model of `config`. Its files are then in `folder`."""
        new_ids = {old: new for new, old in enumerate(ids + self._without_embedding)}
        write_trimmed(self._source_files, self.vocabulary.trimmed(new_ids), new_ids, self.folder)
        tokenizer = load_tokenizer(self.folder, config.to_stock())
        self._check(tokenizer, ids)
        return tokenizer

    def _check(self, tokenizer: Tokenizer, ids: list[int]) -> None:
        """Each new token must stand for the old one, and any text must come back as it does from the source's."""
        source = self.source_tokenizer
        spelled = tokenizer(_AWKWARD_TEXT).input_ids
        is_in_range = len(tokenizer) <= len(ids) + len(self._without_embedding)
        decode = functools.partial(source.decode, clean_up_tokenization_spaces=False)
        if not is_in_range or decode([ids[token] for token in spelled]) != decode(source(_AWKWARD_TEXT).input_ids):
            raise TaperedError("This tokenizer does not load as it was trimmed. Drop vocabulary from --cut.")


def possible_trimming(
    options: Options, config: Config, tokenizer: Tokenizer | None, files: Repository | None
) -> Trimming | None:
    """If the options cut the vocabulary. With "all", a tokenizer that cannot be trimmed gives only a warning."""
    if options.cut is None or options.size is None:
        return None
    if Kind.VOCABULARY not in kinds_to_cut(options.cut, config, options.size, options.is_even):
        return None
    try:
        return Trimming(tokenizer, files, config.vocab_size)
    except TaperedError as error:
        if named_kinds(options.cut) is not None:
            raise TaperedError(f"{error} Drop vocabulary from --cut.") from error
        warnings.warn(f"{error} So it stays whole.", stacklevel=1)
        return None
