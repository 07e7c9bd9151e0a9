"""The step before the loop: choose the tokens to keep, and make a source and a tokenizer that have only those.

A token that just one row has is left out with those that none has. Its word is then split in the rows as a new word
will be split in use, so the model learns from such splits.
"""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from ..aliases import Model, Tokenizer
from ..checkpoint.contents import TOKENIZER
from ..checkpoint.loading import load_tokenizer
from ..checkpoint.repository import Repository
from ..checkpoint.tokenizer_files import tokenizer_spec, write_trimmed
from ..errors import TaperedError
from ..surgery.vocabulary import Vocabulary, tokens_named_in, with_tokens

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
        """The source and its tokenizer with fewer tokens, or `None` if all may stay.

        `counts` has each token's rows. `token_count` says how many tokens stay, given how many the rows have a use for.
        """
        size = source.config.vocab_size
        kept = self.required | tokens_named_in(source.config, size) | tokens_named_in(source.generation_config, size)

        # BPE learns the commonest tokens first, so the order of ids decides among those that the rows do not.
        by_use = np.argsort(-counts, kind="stable")
        repeated = by_use[counts[by_use] >= _FEWEST_ROWS].tolist()
        useful = self.vocabulary.choose(kept, repeated, size)
        count = token_count(len(useful))
        if count >= size:
            return None
        others = sorted(self.vocabulary.texts.keys() - self._without_embedding)
        ids = sorted(self.vocabulary.choose(kept, [*repeated, *others], count))

        new_ids = {old: new for new, old in enumerate(ids + self._without_embedding)}
        model = with_tokens(source, ids)
        write_trimmed(self._source_files, self.vocabulary.trimmed(new_ids), new_ids, self.folder)
        tokenizer = load_tokenizer(self.folder, model.config.to_stock())
        self._check(tokenizer, ids)
        return model, tokenizer

    def _check(self, tokenizer: Tokenizer, ids: list[int]) -> None:
        """Each new token must stand for the old one, and any text must come back as it does from the source's."""
        source = self.source_tokenizer
        spelled = tokenizer(_AWKWARD_TEXT).input_ids
        is_in_range = len(tokenizer) <= len(ids) + len(self._without_embedding)
        if not is_in_range or source.decode([ids[token] for token in spelled]) != source.decode(
            source(_AWKWARD_TEXT).input_ids
        ):
            raise TaperedError("This tokenizer does not load as it was trimmed. Drop vocabulary from --cut.")
