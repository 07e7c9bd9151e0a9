"""The model card, drawn from a checkpoint's history for the person who downloads it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData
from transformers import PreTrainedConfig

from ..families.lookup import is_multimodal, text_part
from .contents import CARD, HISTORY
from .history import Step, public_name, public_value
from .origin import Origin

__all__ = ["Origin", "describe_call", "draw_card", "fenced", "with_name", "write_card"]

_NAME_LINE = re.compile(r'^name = ".*"(?=  # the folder or Hub name)', re.MULTILINE)
_HEADINGS = {"convert": "Converted", "train": "Trained", "export": "Exported", "unknown": "Not recorded"}
_MULTIMODAL_EXAMPLE = """\
from transformers import AutoModelForImageTextToText, AutoProcessor

name = ""  # the folder or Hub name
processor = AutoProcessor.from_pretrained(name, trust_remote_code=True)
model = AutoModelForImageTextToText.from_pretrained(name, trust_remote_code=True)

request = [{"type": "image", "path": "picture.png"}, {"type": "text", "text": "What is in this picture?"}]
chat = [{"role": "user", "content": request}]
inputs = processor.apply_chat_template(
    chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
print(processor.decode(model.generate(**inputs, max_new_tokens=40)[0], skip_special_tokens=True))"""


def fenced(text: str, language: str = "text") -> str:
    """A code block that nothing in `text` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _plain(text: object) -> str:
    """One line of Markdown that shows `text` as it is."""
    return re.sub(r"[\\`*_\[\]<>|#&~$!]", r"\\\g<0>", " ".join(str(text).split())).replace("-\\>", "->")


def with_name(card: str, name: str) -> str:
    """The card, with its loading example pointed at `name`."""
    return _NAME_LINE.sub(lambda _: f"name = {json.dumps(name, ensure_ascii=False)}", card, count=1)


def task_rows(steps: Sequence[Step]) -> dict[str, Any] | None:
    """The last data whose answers the model was made to give."""
    fitted = (entry for step in steps if step.changes_outputs for entry in step.data if entry["role"] == "data")
    return next((entry for entry in reversed(list(fitted)) if entry.get("answers_only")), None)


def draw_card(
    name: str, config: PreTrainedConfig, origin: Origin, steps: Sequence[Step], is_chat: bool, use: str | None = None
) -> str:
    """`use` is a block of commands, for a format that transformers does not load."""
    sees, config = is_multimodal(config), text_part(config)
    is_tapered, task = hasattr(config, "widths"), task_rows(steps)
    tags = ["tapered"] + (["denseformer"] if is_tapered and config.dwa_period else [])
    pipeline = "image-text-to-text" if sees else "text-generation"
    data = ModelCardData(library_name="transformers", pipeline_tag=pipeline, tags=tags, **origin.metadata)
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# {_title(config, steps)}",
        _summary(config, steps, task),
        "## Use",
        use
        or fenced(
            _MULTIMODAL_EXAMPLE
            if sees
            else _example(is_tapered, task["is_chat"] if task else is_chat, task is not None),
            "python",
        ),
        *(_shape(config) if is_tapered else []),
        "## How it was made",
        "Each step starts from the one before, and its figures are for the weights as it saved them. "
        f"`{HISTORY}` has the same as data.",
        *(part for number, step in enumerate(steps, 1) for part in _step(number, step)),
        "## Licence",
        _licence(origin) + (_code_licence(config) if is_tapered else ""),
    ]
    return with_name("\n\n".join(sections) + "\n", public_name(Path(name)))


def _title(config: PreTrainedConfig, steps: Sequence[Step]) -> str:
    first, deeds = steps[0], []
    if first.options.get("from_scratch") or "name" not in first.source:
        subject = f"A {config.model_type.removeprefix('tapered_')} model"
    else:
        subject = _plain(first.source["name"].rpartition("/")[2])
    for step in steps:
        before, after = (step.figures.get(f"parameters_{when}", 0) for when in ("before", "after"))
        if step.command == "train":
            deeds.append("trained from scratch" if step.options.get("from_scratch") else "fine-tuned")
        elif step.command == "convert" and step.changes_outputs:
            deeds.append("shrunk" if after < before else "healed" if step.options.get("heal_tokens") else "reshaped")
    deeds += ["with early exits"] * bool(getattr(config, "exit_lens", False) or _trained_sampler(config))
    deeds += ["with DWA"] * bool(getattr(config, "dwa_period", None))
    title = ", ".join([subject, *dict.fromkeys(deeds)])
    if not (count := steps[-1].figures.get("parameters_after")):
        return title
    unit, size = next((unit, size) for unit, size in (("B", 1e9), ("M", 1e6), ("K", 1e3), ("", 1)) if count >= size)
    return f"{title} ({count / size:.3g}{unit} parameters)"


def _trained_sampler(config: PreTrainedConfig) -> bool:
    return getattr(config, "depth_sampler", None) is not None and not config.depth_sampler_unused


def _summary(config: PreTrainedConfig, steps: Sequence[Step], task: dict[str, Any] | None) -> str:
    if hasattr(config, "widths"):
        packages = "".join(f"{_plain(name)}, " for name in config.family.requires)
        lines = [
            f"A decoder of {config.num_hidden_layers} layers, with the MLP widths below. It carries its own code, so "
            f"it needs only {packages}torch and transformers 5.17 or later."
        ]
    else:
        lines = [f"A {_plain(config.model_type)} checkpoint of {config.num_hidden_layers} layers."]
    if task:
        lines.append(f"It was made for one task, that of {_plain(', '.join(task['names']))}, and may fail at others.")
    changed = [number for number, step in enumerate(steps, 1) if step.changes_outputs]
    if not changed:
        lines.append("At full depth it gives the same outputs as its source.")
    elif steps[changed[-1] - 1].figures.keys() & {"losses", "held_out_loss"}:
        lines.append(f"Step {changed[-1]} was the last to change its outputs, and has its figures.")
    else:
        lines.append(f"Its quality has not been recorded since step {changed[-1]} changed its outputs.")
    return " ".join(lines)


def _shape(config: PreTrainedConfig) -> list[str]:
    dwa = f"dilation {config.dwa_dilation}, period {config.dwa_period}" if config.dwa_period else "off"
    sampler = f"{config.depth_sampler}{', not yet trained with' * config.depth_sampler_unused}"
    exits = "Pass `exit_depth=k` to a call or to `generate` to stop after k layers."
    if not config.exit_lens and not _trained_sampler(config):
        exits += " No early exit of this model was trained or fitted, so expect them to predict badly."
    return [
        "## Shape",
        "| setting | value |\n| --- | --- |\n"
        f"| MLP widths | {', '.join(map(str, config.widths))} |\n"
        f"| depth-weighted averaging (DWA) | {dwa} |\n"
        f"| depth sampler | {sampler if config.depth_sampler else 'off'} |\n"
        f"| exit lens | {'on' if config.exit_lens else 'off'} |\n"
        f"| default exit depth | {config.exit_depth or config.num_hidden_layers} |",
        exits,
    ]


def _step(number: int, step: Step) -> list[str]:
    parts = [f"### {number}. {_HEADINGS.get(step.command) or _plain(step.command)}"]
    parts += [fenced(step.command_line(), "bash")] if step.source or step.typed else []
    for entry in (entry for entry in step.data if "tokens" in entry):
        rows = f"{entry['rows']:,} rows and " if entry["rows"] else ""
        verb = "It read" if entry["role"] == "data" else "It was scored on"
        parts.append(f"{verb} {rows}{entry['tokens']:,} tokens of {_plain(', '.join(entry['names']))}.")
    return [*parts, *([fenced(step.results)] if step.results else []), *map(_plain, step.notes)]


def _licence(origin: Origin) -> str:
    named = origin.metadata.get("license_name") or origin.metadata.get("license")
    files = ", ".join(file.name for file in origin.legal_files)
    if not named and not files:
        return "No licence came with the weights."
    return (
        f"The source's licence applies to the weights: {_plain('; see '.join(map(str, filter(None, (named, files)))))}."
    )


def _code_licence(config: PreTrainedConfig) -> str:
    own = ", except for the architecture's own, whose names start with `own_`" * (config.family.kind == "registered")
    return f" The Python files are under Apache-2.0{own}."


def _example(remote_code: bool, is_chat: bool, is_task: bool) -> str:
    trust = ", trust_remote_code=True" if remote_code else ""
    text = "What is the capital of France?" if is_chat else "The capital of France is"
    prompt = '"..."  # a request, written as in the rows of its task' if is_task else f'"{text}"'
    chat = """chat = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")"""
    return f"""\
from transformers import AutoModelForCausalLM, AutoTokenizer

name = ""  # the folder or Hub name
tokenizer = AutoTokenizer.from_pretrained(name{trust})
model = AutoModelForCausalLM.from_pretrained(name{trust})

prompt = {prompt}
{chat if is_chat else 'inputs = tokenizer(prompt, return_tensors="pt")'}
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=40)[0]))"""


def describe_call(function: str, *args: object, **options: object) -> str:
    """A Python call in names and numbers, for `write_card`."""
    named = [f"{name}={public_value(name, value)!r}" for name, value in options.items() if name != "hub_token"]
    return f"{function}({', '.join([*(repr(public_value('', value)) for value in args), *named])})"


def write_card(folder: Path, name: str, config: PreTrainedConfig, origin: Origin, command: str, results: str) -> None:
    """Write README.md and copy the source's licence files, for a checkpoint that your own program made."""
    steps = [*origin.steps, Step("Made", typed=command, results=results)]
    (folder / CARD).write_text(with_name(draw_card(name, config, origin, steps, False), name), encoding="utf-8")
    origin.copy_legal_files(folder)
