"""Imports that wait until they are needed, so that `import tapered` and `tapered --help` load no other library."""

import importlib.util
import re
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Where each module of an earlier release is now, as a pattern and the modules that replace it.
_MOVED = {
    "(dwa|lens)": r"modeling.\1_tapered",
    "telescopic": "modeling.configuration_tapered modeling.telescopic_tapered",
    "rwkv": "surgery.rebuilding modeling.rwkv_tapered",
    "layers": "modeling.modeling_tapered",
    "(schedules|tapering)": r"configuration.\1",
    r"(configuration\.)?registration": "families.registration",
    r"configuration\.families": "families.lookup",
    r"configuration\.detecting(.*)": r"families.detecting\1",
    r"configuration\.own(.*)": r"families.registered\1",
    r"(configuration|conversion|conversion\.cutting)\.neurons": "surgery.neurons",
    r"(conversion\.exporting|export)\.cutting": "export.one_exit",
    r"checkpoint\.own_code": "checkpoint.remote_code",
    r"conversion\.exporting(.*)": r"export\1",
    r"conversion\.publish": "checkpoint.publish",
    r"conversion\.lens_fitting": "conversion.lens.fitting",
    r"conversion\.(measuring|planning)": r"conversion.sizing.\1",
    r"conversion\.(last_layer|resizing|shrinking|surgeon)": r"conversion.cutting.\1",
}


def lazy_names(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` leads from a pattern of names to the module that has them."""

    def find(name: str) -> Any:
        if home := next((home for pattern, home in homes.items() if re.fullmatch(pattern, name)), None):
            return getattr(importlib.import_module(home, package), name)
        if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


class _ReleasedPaths(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            if match := re.fullmatch(rf"tapered\.{old}", name):
                return ModuleSpec(name, self, origin=match.expand(new))
        return None

    def exec_module(self, module: Any) -> None:
        for home in module.__spec__.origin.split():
            vars(module).update(vars(importlib.import_module(f"tapered.{home}")) | {"__name__": module.__name__})


class _AfterImport(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self.name else []
        spec: Any = next(filter(None, (finder.find_spec(name, *args) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_call(module: ModuleType) -> None:
                execute(module)
                self.action()

            spec.loader.exec_module = execute_then_call
        return spec


def keep_released_paths() -> None:
    sys.meta_path.insert(0, _ReleasedPaths())


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once the library `name` is imported, which may be now."""
    action() if sys.modules.get(name) else sys.meta_path.insert(0, _AfterImport(name, action))
