"""Writes the text of a module like those in modeling/. It must be text, because a checkpoint ships it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import transformers

from .. import modeling

Home = tuple[str, str]  # the A and B of `from A import B`, for a module


def installed_home(thing: Any) -> Home:
    """Where a library keeps the module that defines a class or a function."""
    package, _, module = thing.__module__.rpartition(".")
    return package, module


class ModuleText:
    """Class statements, with the imports that they need.

    Args:
        docstring: The module's first line.
        home_of: Finds the module to import for a class or a function that is not one of the shipped ones.
    """

    def __init__(self, docstring: str, home_of: Callable[[Any], Home] = installed_home) -> None:
        self.docstring = docstring
        self.home_of = home_of
        self.aliases: dict[Home, str] = {}
        self.shipped_names: dict[str, set[str]] = defaultdict(set)
        self.statements: list[str] = []

    def name(self, thing: Any) -> str:
        """Import a class or a function, and return what the module calls it."""
        package, _, file = thing.__module__.rpartition(".")
        if package == modeling.__name__:
            self.shipped_names[file].add(thing.__name__)
            return thing.__name__
        exported: Any = getattr(transformers, thing.__name__, False)
        if exported is thing:  # its public name outlives any move of its file
            self.aliases[("", "transformers")] = "transformers"
            return f"transformers.{thing.__name__}"
        home = self.home_of(thing)
        if home not in self.aliases:
            self.aliases[home] = home[1] if home[1] not in self.aliases.values() else f"stock_{len(self.aliases)}"
        return f"{self.aliases[home]}.{thing.__name__}"

    def add_class(self, name: str, bases: Sequence[Any], body: Sequence[str] = ()) -> None:
        """A base is a class, or the name of one that this module defines."""
        base_names = [base if isinstance(base, str) else self.name(base) for base in bases]
        header = f"class {name}({', '.join(base_names)}):"
        self.statements.append(f"{header}\n{_indented(body or ['pass'])}")

    def add_shipped_files(self, modules: Sequence[str]) -> None:
        """Have these modules beside this one saved with it."""
        imports = [f"from .{module} import __name__" for module in modules]
        self.statements.append(
            f"if False:  # transformers copies the files that are named in this form\n{_indented(imports)}"
        )

    def __str__(self) -> str:
        imports = []
        for (package, module), alias in sorted(self.aliases.items(), key=lambda entry: entry[0][0] == "."):
            line = f"from {package} import {module}" if package else f"import {module}"
            imports.append(line if alias == module else f"{line} as {alias}")
        imports.append("")
        for file, names in sorted(self.shipped_names.items()):
            imports.append(f"from .{file} import {', '.join(sorted(names))}")
        opening = "\n".join([f'"""{self.docstring}"""', "", *imports])
        return "\n\n\n".join([opening, *self.statements]) + "\n"


def call(function: str, arguments: Mapping[str, str]) -> str:
    """The text of a call, with one keyword on each line. The values are text already."""
    lines = [f"{name}={value}," for name, value in arguments.items()]
    return f"{function}(\n{_indented(lines)}\n)"


def _indented(pieces: Sequence[str]) -> str:
    lines = "\n".join(pieces).split("\n")
    return "\n".join(f"    {line}" if line else "" for line in lines)
