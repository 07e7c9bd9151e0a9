"""A user's modules as the flat files that a checkpoint can ship: each imports the others by a relative name."""

import ast
import functools
import importlib.metadata
import importlib.util
import itertools
import re
import sys
import tokenize
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ..detecting.trials import Unfit

FAMILY_MODULE = "own_family_tapered"
_ALWAYS_THERE = {"torch", "transformers", "huggingface_hub"}
_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


class Bundle:
    """The modules that define some classes, and all of the user's that those import."""

    def __init__(self, *roots: Any) -> None:
        self.packages = {root.__module__.partition(".")[0] for root in roots} - _ALWAYS_THERE
        self.names: dict[str, str] = {}  # the shipped name of each module
        self.sources: dict[str, str] = {}  # by shipped name
        self.requires: set[str] = set()
        for root in roots:
            self.home_of(root)

    def home_of(self, thing: Any) -> tuple[str, str]:
        """The arguments of `from A import B` for the module that defines a class or a function."""
        module = thing.__module__
        if module == "__main__" or not thing.__qualname__.isidentifier():
            raise Unfit(
                f"{thing.__name__} cannot be imported, so a checkpoint could not ship it",
                "Define it at the top level of a module of its own, and import that.",
            )
        if self._is_authors(module):
            return ".", self._shipped(module)
        package, _, name = module.rpartition(".")
        return package, name

    def loaded_modules(self) -> dict[str, ModuleType]:
        """Those of the author's modules that have been imported, by their shipped names."""
        return {shipped: sys.modules[name] for name, shipped in self.names.items() if name in sys.modules}

    def _is_authors(self, module: str) -> bool:
        top = module.partition(".")[0]
        if top in self.packages:
            return True
        if top in _ALWAYS_THERE or top in sys.stdlib_module_names:
            return False
        self.requires.update(_distributions().get(top, ())[:1])
        return top not in _distributions() and _exists(top)  # one that is absent was an optional import

    def _shipped(self, module: str) -> str:
        if module not in self.names:
            name = self._free_name(module)
            self.names[module] = name  # before its text is read, since modules may import each other
            self.sources[name] = self._rewritten(module)
        return self.names[module]

    def _free_name(self, module: str) -> str:
        stem = re.sub(r"^own_(.+)_tapered$", r"\1", module.rpartition(".")[2])  # it may have been shipped before
        taken = {FAMILY_MODULE, *self.names.values()}
        name = f"own_{stem}_tapered"
        for number in itertools.count(2):
            if name not in taken:
                break
            name = f"own_{stem}_{number}_tapered"
        return name

    def _rewritten(self, module: str) -> str:
        """Its text, with no change but to its imports, and without what uses tapered or runs as a script."""
        spec = getattr(sys.modules.get(module), "__spec__", None) or importlib.util.find_spec(module)
        if spec is None or not (spec.origin or ".py").endswith(".py"):
            raise Unfit(f"{module} is not a Python file", "Install it as a package, which checkpoints then require.")
        if spec.origin is None:  # a folder with no __init__.py
            return ""
        with tokenize.open(spec.origin) as file:
            text = file.read().encode()  # ast counts columns in bytes
        starts = [0, *itertools.accumulate(map(len, text.splitlines(keepends=True)))]
        edits = sorted(self._edits(ast.parse(text), spec.parent or ""), key=lambda edit: _span(edit[0], starts))
        for node, replacement in reversed(edits):
            start, end = _span(node, starts)
            text = text[:start] + replacement.encode() + text[end:]
        return text.decode()

    def _edits(self, tree: ast.Module, package: str) -> list[tuple[ast.stmt, str]]:
        """The statements that change, each with its new text."""
        names_from_tapered = set()
        for node in _imports(tree):
            for alias in node.names:
                if _is_tapered(node, alias):
                    names_from_tapered.add((alias.asname or alias.name).partition(".")[0])

        edits: list[tuple[ast.stmt, str]] = []
        for statement in tree.body:
            used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
            calls_tapered = used & names_from_tapered and not isinstance(statement, _DEFINITIONS)
            is_script = isinstance(statement, ast.If) and "'__main__'" in ast.unparse(statement.test)
            if is_script or calls_tapered:
                edits.append((statement, "pass"))
                continue
            for node in _imports(statement):
                lines = [self._line(node, alias, package) for alias in node.names]
                if any(lines):
                    kept = [line or _alone(node, alias) for line, alias in zip(lines, node.names, strict=True)]
                    edits.append((node, "; ".join(dict.fromkeys(kept))))
        return edits

    def _line(self, node: ast.Import | ast.ImportFrom, alias: ast.alias, package: str) -> str | None:
        """What one name of an import becomes, if it changes."""
        if _is_tapered(node, alias):
            return "pass"
        if isinstance(node, ast.Import):
            if not self._is_authors(alias.name):
                return None
            if "." in alias.name and not alias.asname:
                raise Unfit(f"its code has `import {alias.name}`", f"Write `import {alias.name} as NAME`.")
            return f"from . import {self._shipped(alias.name)} as {alias.asname or alias.name}"
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        if not self._is_authors(module):
            return None
        if _is_submodule(module, alias.name):
            return f"from . import {self._shipped(f'{module}.{alias.name}')} as {alias.asname or alias.name}"
        return f"from .{self._shipped(module)} import {ast.unparse(alias)}"


def _imports(tree: ast.AST) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def _is_tapered(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> bool:
    module = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
    return module.partition(".")[0] == "tapered"


def _alone(node: ast.Import | ast.ImportFrom, alias: ast.alias) -> str:
    if isinstance(node, ast.Import):
        return ast.unparse(ast.Import([alias]))
    return ast.unparse(ast.ImportFrom(node.module, [alias], node.level))


def _span(node: Any, starts: list[int]) -> tuple[int, int]:
    return starts[node.lineno - 1] + node.col_offset, starts[node.end_lineno - 1] + node.end_col_offset


def _exists(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def _is_submodule(package: str, name: str) -> bool:
    """A package may bind the name of one of its modules to a function from it."""
    loaded = sys.modules.get(package)
    module = sys.modules.get(f"{package}.{name}")
    if hasattr(loaded, name):
        return module is not None and getattr(loaded, name) is module
    return hasattr(loaded, "__path__") and _exists(f"{package}.{name}")
