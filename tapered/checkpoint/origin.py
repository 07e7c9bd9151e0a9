"""The papers that travel from a source to what is made of it: its licence and its history."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from ..aliases import Name
from ..errors import TaperedError
from .contents import CARD, HISTORY, LEGAL
from .history import Step, describe_source, history_from_card, read_history
from .repository import Repository

_INHERITED_METADATA = r"license(_name|_link)?|language|extra_gated_\w+"
_PAPERS = f"(?i)readme\\.md|{re.escape(HISTORY)}"


@dataclass(frozen=True)
class Origin:
    """What a checkpoint inherits from its source."""

    metadata: dict[str, Any] = field(default_factory=dict)
    legal_files: tuple[Path, ...] = ()
    steps: tuple[Step, ...] = ()

    @classmethod
    def of(cls, name: Name | Repository) -> "Origin":
        source = Repository.of(name)
        metadata: dict[str, Any] = {}
        legal: dict[str, Path] = {}
        for at_root in (True, False):  # a repository's licence covers its subfolders, unless they have their own
            papers = {name.casefold(): path for name, path in source.fetch(_PAPERS, at_root=at_root).items()}
            card, fields = _read_card(papers.get(CARD.casefold()))
            metadata |= {
                key: value
                for key, value in fields.items()
                if re.fullmatch(_INHERITED_METADATA, str(key)) and value is not None
            }
            legal |= source.fetch(LEGAL, at_root=at_root)
        steps = read_history(papers[HISTORY]) if HISTORY in papers else history_from_card(card)
        # A local card's own base_model names the model before it, so only a source read from the Hub is trusted.
        sources = [*(step.source for step in steps), describe_source(source)]
        on_hub = [known["name"] for known in sources if known.get("is_on_hub")]
        if on_hub:
            metadata["base_model"] = on_hub[-1]
        return cls(metadata, tuple(legal.values()), tuple(steps))

    def with_terms_of(self, adapter: "Origin") -> "Origin":
        """With an adapter's licence files too, and its metadata where the base has none."""
        names = {file.name for file in self.legal_files}
        more = tuple(file for file in adapter.legal_files if file.name not in names)
        return Origin(adapter.metadata | self.metadata, self.legal_files + more, self.steps)

    def steps_to(self, folder: Path, is_tapered: bool) -> list[Step]:
        """The recorded steps, and one more if the weights in `folder` are not those that the last of them saved."""
        if self.steps and not self.steps[-1].describes(folder):
            note = "The weights were changed by other means, so the figures above no longer describe them."
        elif is_tapered and not self.steps:
            note = "The source was a tapered model with no recorded history. What it had already lost is not known."
        else:
            return list(self.steps)
        return [*self.steps, Step("unknown", notes=[note], version=None)]

    def copy_legal_files(self, folder: Path) -> None:
        for file in self.legal_files:
            shutil.copyfile(file, folder / file.name)


def _read_card(path: Path | None) -> tuple[str, dict[str, Any]]:
    """Its text and its metadata. `ModelCard` would also check parts that are not inherited, such as its results."""
    if path is None:
        return "", {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        block = REGEX_YAML_BLOCK.search(text)
        return text, dict(yaml.safe_load(block[2]) or {}) if block else {}
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise TaperedError(f"Cannot read the licence from the metadata in {path}. Make it UTF-8 YAML.") from error
