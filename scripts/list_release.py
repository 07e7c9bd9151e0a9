"""Lists what a release offers, so that tests/release can hold every later version to it.

Run it with the release's source first on the path, and name the list after the commit:

    PYTHONPATH=RELEASE python scripts/list_release.py > tests/release/COMMIT.json

The list has three parts. `flags` describes each command's arguments. `names` maps each offered `module:name` to its
parameters. `attributes` does the same for what the docs reach from a model, such as `model.base_model.new_pass`.

`null` in place of parameters means that only the name is held. In a list of parameters, `*` marks one that is given by
keyword, `**` one that takes any other keywords, and `...` a default that is not a literal.
"""

import argparse
import ast
import dataclasses
import functools
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path
from typing import Any, is_typeddict
from unittest import mock

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import tapered
from tapered.cli.parser import parse

PACKAGE = Path(tapered.__file__).parent
ROOT = PACKAGE.parent
USERS = ("benchmarks", "tests")  # the folders that use the package from outside
Parameters = list[str] | None


def command_parsers() -> dict[str, argparse.ArgumentParser]:
    """Each command's parser. `parse` builds them for itself, so they are caught as it uses them."""
    real = argparse.ArgumentParser.parse_known_args
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=real) as spy:
        parse(["families"])
    top_parser = spy.call_args_list[0].args[0]
    (commands,) = [action for action in top_parser._actions if isinstance(action, argparse._SubParsersAction)]
    return commands.choices


def describe_argument(action: argparse.Action) -> dict[str, Any]:
    """What a script that gives or omits this argument relies on."""
    description: dict[str, Any] = {"takes": "value"}
    if action.nargs == 0:
        description["takes"] = "nothing"
    elif action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction):
        description["takes"] = "values"
    if action.required:
        description["required"] = True
    if action.choices:
        description["choices"] = list(action.choices)
    # The library holds the defaults, and the help states them.
    stated = re.search(r"\(default: (.*)\)", action.help or "")
    if stated:
        description["default"] = stated[1]
    return description


def flags() -> dict[str, dict[str, Any]]:
    """Each command's flags by name, and its positional arguments by their place."""
    listed = {}
    for command, parser in command_parsers().items():
        positional = [action for action in parser._actions if not action.option_strings]
        by_place = {f"argument {place}": action for place, action in enumerate(positional, 1)}
        actions = by_place | parser._option_string_actions
        listed[command] = {name: describe_argument(action) for name, action in actions.items()}
    return listed


def default_text(default: Any) -> str:
    """A default as source text, or `...` if it is not a literal."""
    try:
        ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return "..."
    return repr(default)


def is_ours(thing: Any) -> bool:
    """Whether the package defines this function or class."""
    is_code = inspect.isroutine(thing) or inspect.isclass(thing)
    return is_code and str(getattr(thing, "__module__", None)).startswith("tapered")


def parameters(thing: Any) -> Parameters:
    """The parameters of a function or class, unless another library decides them."""
    if is_typeddict(thing):
        return [f"*{key}" for key in thing.__annotations__]
    if not is_ours(thing.__init__ if inspect.isclass(thing) else thing):
        return None
    listed = []
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            continue
        text = {parameter.KEYWORD_ONLY: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "") + parameter.name
        if parameter.default is not parameter.empty:
            text += f"={default_text(parameter.default)}"
        listed.append(text)
    return listed


def members(cls: type) -> list[str]:
    """The public methods and properties that the package gives a class."""
    found = []
    for name, member in inspect.getmembers(cls):
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        if is_ours(member) and not name.startswith("_"):
            found.append(name)
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [name for name in found if name not in {field.name for field in fields}]


def manual() -> str:
    """The text of the README, the docs, the model cards and the examples."""
    files = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("model_cards/*.md")]
    files += ROOT.glob("examples/*.py")
    return "\n".join(file.read_text(encoding="utf-8") for file in sorted(files))


def sources(pattern: str) -> dict[str, str]:
    """The text of the package's files that match `pattern`, by their module's name."""
    found = {}
    for file in sorted(PACKAGE.glob(pattern)):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        found[module] = file.read_text(encoding="utf-8")
    return found


def exported_paths() -> set[str]:
    """Every name in an `__all__`."""
    paths = set()
    for module, source in sources("**/*.py").items():
        if re.search(r"^__all__ =", source, re.MULTILINE):
            paths.update(f"{module}:{name}" for name in importlib.import_module(module).__all__)
    return paths


def documented_paths(text: str) -> set[str]:
    """Every dotted path into the package, and every name that an example imports from it."""
    paths = set()
    for module, name in re.findall(r"(?<![\w./-])(tapered(?:\.\w+)*)\.(\w+)", text):
        paths.add(f"{module}:{name}")
    for module, imported in re.findall(r"from (tapered[\w.]*) import ([\w, ]+)", text):
        paths.update(f"{module}:{name.strip()}" for name in imported.split(","))
    return paths


def class_paths(text: str) -> set[str]:
    """The model classes, which import by name, and the classes that the manual's code names without a path."""
    code = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL))
    named = set(re.findall(r"\w+", code)) | set(re.findall(r"\) -> (\w+)$", text, re.MULTILINE))
    paths = set()
    for module, source in sources("**/*.py").items():
        for name in re.findall(r"^class (\w+)", source, re.MULTILINE):
            if name.startswith("Tapered") and hasattr(tapered, name):
                paths.add(f"tapered:{name}")
            if name in named:
                paths.add(f"{module}:{name}")
    return paths


def names(text: str) -> dict[str, Parameters]:
    """Every offered name, with those members of its classes that are used from outside the package."""
    programs = [file.read_text(encoding="utf-8") for folder in USERS for file in ROOT.glob(f"{folder}/**/*.py")]
    used = set(re.findall(r"[.`](\w+)", "\n".join([text, *programs]))) | {"to_dict"}  # which `--json` prints
    listed: dict[str, Parameters] = dict.fromkeys(class_paths(text))
    for path in exported_paths() | documented_paths(text):
        thing = pkgutil.resolve_name(path)
        listed[path] = parameters(thing)
        # What a model and its config offer is listed under `attributes`.
        if inspect.isclass(thing) and not thing.__module__.startswith("tapered.modeling"):
            for member in used.intersection(members(thing)):
                listed[f"{path}.{member}"] = parameters(getattr(thing, member))
    return dict(sorted(listed.items()))


def example_model() -> torch.nn.Module:
    """A tiny model that has every attribute of the docs: it was converted, has DWA, and has taken a training step."""
    config = LlamaConfig(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    model = tapered.convert(LlamaForCausalLM(config), "keep", dwa="1x1", depth_sampler="uniform")
    ids = torch.tensor([[3, 4, 5]])
    model.train()(ids, labels=ids)
    return model


def attribute(model: torch.nn.Module, path: str) -> Any:
    """What a path such as `model.config.widths` leads to."""
    return functools.reduce(getattr, path.split(".")[1:], model)


def attributes(text: str) -> dict[str, Parameters]:
    """What the manual reaches from a model or its config."""
    model = example_model()
    paths = set(re.findall(r"(?<![\w./-])model(?:\.[a-z]\w*)+", text))
    paths |= {f"model.{path}" for path in re.findall(r"(?<![\w./-])config\.[a-z]\w*", text)}
    listed = {}
    for path in sorted(paths):
        try:
            listed[path] = parameters(attribute(model, path))
        except AttributeError:  # a file such as config.json, or a field of another family
            continue
    return listed


def one_entry_a_line(entries: dict[str, Any], depth: int, indent: str = "") -> str:
    """JSON that is unfolded `depth` levels deep."""
    if depth == 0:
        return json.dumps(entries)
    inner = indent + "  "
    lines = [f"{inner}{json.dumps(key)}: {one_entry_a_line(value, depth - 1, inner)}" for key, value in entries.items()]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main() -> None:
    """Print the list."""
    text = manual()
    print('{"flags":', one_entry_a_line(flags(), 2) + ",")
    print('"names":', one_entry_a_line(names(text), 1) + ",")
    print('"attributes":', one_entry_a_line(attributes(text), 1) + "}")


if __name__ == "__main__":
    main()
