"""Model cards, and the licence that travels from a source to what is made of it."""

import json
import os
import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import ModelCard, ModelCardData, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import disable_progress_bars
from transformers import PreTrainedConfig

from ..aliases import Name
from ..errors import TaperedError

_LEGAL_FILES = ("LICEN[SC]E*", "Licen[sc]e*", "licen[sc]e*", "NOTICE*", "Notice*", "COPYING*", "USE_POLICY*")
_SOURCE_FILES = ["README.md", *_LEGAL_FILES]
_INHERITED_METADATA = ("license", "license_name", "license_link", "language")
_NAME_LINE = re.compile(r'^name = ".*"(?=  # the folder or Hub name)', re.MULTILINE)


@dataclass(frozen=True)
class Origin:
    """What a checkpoint inherits from its source."""

    metadata: dict[str, Any] = field(default_factory=dict)
    legal_files: tuple[Path, ...] = ()

    @classmethod
    def of(cls, name: Name) -> "Origin":
        is_local = os.path.exists(name)
        try:
            with disable_progress_bars():
                folder = Path(name if is_local else snapshot_download(str(name), allow_patterns=_SOURCE_FILES))
        except LocalEntryNotFoundError:  # offline, with no snapshot in the cache
            return cls({"base_model": str(name)})
        source = _card_metadata(folder / "README.md")
        metadata = {key: source[key] for key in _INHERITED_METADATA if key in source}
        # The Hub accepts only its own names here, so a local source passes on the base that it names itself.
        if base := (source.get("base_model") if is_local else str(name)):
            metadata["base_model"] = base
        files = {file for pattern in _LEGAL_FILES for file in folder.glob(pattern) if file.is_file()}
        return cls(metadata, tuple(sorted(files)))

    def copy_legal_files(self, folder: Path) -> None:
        for file in self.legal_files:
            shutil.copyfile(file, folder / file.name)


def _card_metadata(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        text = path.read_text(encoding="utf-8-sig")
        return ModelCard(text).data.to_dict() if text.lstrip().startswith("---") else {}
    except (ValueError, yaml.YAMLError) as error:
        raise TaperedError(f"Cannot read the licence from the metadata in {path}. Make it UTF-8 YAML.") from error


def fenced(text: str, language: str = "text") -> str:
    """A code block that nothing in `text` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def describe_call(function: str, *args: object, **options: object) -> str:
    """A Python call as the card's record of how a checkpoint was made."""
    named = [f"{name}={_shown(value)}" for name, value in options.items() if name != "hub_token"]
    return f"{function}({', '.join([*map(_shown, args), *named])})"


def _shown(value: object) -> str:
    """Names and numbers only. Cards are published, and data given as rows must not be."""
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, list | tuple) and all(isinstance(item, str | os.PathLike | int) for item in value):
        return f"[{', '.join(map(_shown, value))}]"
    return repr(value) if isinstance(value, int | float | None) else f"<{type(value).__name__}>"


def with_name(card: str, name: str) -> str:
    """The card, with its loading example pointed at `name`."""
    return _NAME_LINE.sub(lambda _: f"name = {json.dumps(name, ensure_ascii=False)}", card, count=1)


def write_card(folder: Path, name: str, config: PreTrainedConfig, origin: Origin, command: str, results: str) -> None:
    """Write README.md and copy the source's licence files."""
    is_tapered = hasattr(config, "widths")
    tags = ["tapered"] + (["denseformer"] if is_tapered and config.dwa_period else [])
    data = ModelCardData(library_name="transformers", pipeline_tag="text-generation", tags=tags, **origin.metadata)
    sections = [
        f"---\n{data.to_yaml()}\n---",
        *(_describe(config) if is_tapered else _describe_export(config)),
        "## Use",
        fenced(_example(is_tapered), "python"),
        "## How it was made",
        fenced(command),
        "## Results",
        fenced(results),
        "## Licence",
        "The source's licence applies to the weights." if origin.metadata.get("license") or origin.legal_files
        else "No licence was found for the weights.",
    ]  # fmt: skip
    if is_tapered:
        sections[-1] += " The Python files are under Apache-2.0."
    (folder / "README.md").write_text(with_name("\n\n".join(sections) + "\n", name), encoding="utf-8")
    origin.copy_legal_files(folder)


def _describe(config: PreTrainedConfig) -> list[str]:
    layers = config.num_hidden_layers
    dwa = f"dilation {config.dwa_dilation}, period {config.dwa_period}" if config.dwa_period else "off"
    return [
        f"# A tapered {config.family.model_type} model",
        f"A decoder of {layers} layers, each with its own MLP width. It carries its own code, so it needs only torch "
        f"and transformers 5.17 or later. Pass `exit_depth=k` to a call or to `generate` to stop after k layers. An "
        "exit predicts well only if a depth sampler trained it or it has a lens.",
        "| setting | value |\n| --- | --- |\n"
        f"| MLP widths | {', '.join(map(str, config.widths))} |\n"
        f"| depth-weighted averaging | {dwa} |\n"
        f"| depth sampler | {config.depth_sampler or 'off'} |\n"
        f"| exit lens | {'on' if config.exit_lens else 'off'} |\n"
        f"| default exit depth | {config.exit_depth or layers} |",
    ]


def _describe_export(config: PreTrainedConfig) -> list[str]:
    return [
        f"# A {config.model_type} model exported from a tapered one",
        f"A stock checkpoint of {config.num_hidden_layers} layers, with no code of its own.",
    ]


def _example(remote_code: bool) -> str:
    trust = ", trust_remote_code=True" if remote_code else ""
    return f"""\
from transformers import AutoModelForCausalLM, AutoTokenizer

name = ""  # the folder or Hub name
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = AutoModelForCausalLM.from_pretrained(name{trust})

inputs = tokenizer("The capital of France is", return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0]))"""
