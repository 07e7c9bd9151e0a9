"""What a checkpoint is made of, by file name. Commands copy, replace and upload these files, and no others."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

CONFIG, GENERATION, CARD, HISTORY = "config.json", "generation_config.json", "README.md", "tapered_history.json"
TOKENIZER_CONFIG, ADAPTER_CONFIG = "tokenizer_config.json", "adapter_config.json"

# In the order in which transformers looks for them.
WEIGHT_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
WEIGHTS = (
    r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors(\.index\.json)?|pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
)
VOCABULARY = r"tokenizer(\.[\d.]+)?\.json|tokenizer\.model(\.v\d+)?|vocab\.(json|txt)|tekken\.json|\w+\.tiktoken"
VOCABULARY += r"|(spiece|sentencepiece(\.bpe)?|tiktoken)\.model"
TOKENIZER = rf"{VOCABULARY}|merges\.txt|(tokenizer_config|special_tokens_map|added_tokens)\.json"
TOKENIZER += r"|chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja"
TOKENIZER += r"|((video_)?pre)?processor_config\.json"
LEGAL = r"(?i)(?!.*\.(py|json|ya?ml|csv)$)(\w+[-_])?(licen[cs]e|notice|copying|use_policy)[\w.-]*"

_ADAPTER = r"(adapter/)?adapter_(config\.json|model\.(safetensors|bin))"
_USUAL_LEGAL = r"(?i)(licen[cs]e|notice|copying|use_policy)(\.(md|txt))?"
_CODE = r"\w+_tapered\.py"
# Version 0.1 shipped these nine. Any fewer of such names are the user's own.
_FIRST_CODE = {f"{name}.py" for name in ("configuration", "dwa", "errors", "families", "layers", "lens", "modeling")}
_FIRST_CODE |= {"rwkv.py", "telescopic.py"}
_SUBFOLDERS = ("adapter", "additional_chat_templates")


def matching(pattern: str, names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if re.fullmatch(pattern, name))


def file_names(folder: Path) -> list[str]:
    """Those at the top of `folder`, and in the folders where a checkpoint keeps some."""
    entries = (entry for place in ("", *_SUBFOLDERS) for entry in (folder / place).glob("*"))
    return sorted(entry.relative_to(folder).as_posix() for entry in entries if not entry.is_dir())


def _loaded(names: Collection[str]) -> set[str]:
    """The files that decide what loads."""
    found = {*matching("|".join((WEIGHTS, TOKENIZER, _ADAPTER, _CODE)), names), *{CONFIG, GENERATION} & set(names)}
    return found | (_FIRST_CODE if _FIRST_CODE.issubset(names) else set())


def checkpoint_files(names: Collection[str]) -> set[str]:
    return _loaded(names) | {*matching(LEGAL, names), *{CARD, HISTORY} & set(names)}


def stale_files(old: Collection[str], new: Collection[str]) -> set[str]:
    """Of the files where a checkpoint is to go, those that belong to an earlier one and that `new` does not replace.

    A licence or a README with no checkpoint beside it is the user's, as in a fresh clone.
    """
    stale = _loaded(old) | ({CARD, HISTORY} & set(old) if HISTORY in old else set())
    return stale.union(matching(_USUAL_LEGAL, old) if CONFIG in old else ()) - set(new)
