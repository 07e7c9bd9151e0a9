"""Imports that wait until they are needed, so that `import tapered` and `tapered --help` load no other library.

Two finders go on `sys.meta_path`. One answers only for the module paths of earlier releases. The other answers only for
one library's name, and lets the usual finder do the work.
"""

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
    r"(dwa|lens)": r"modeling.\1_tapered",
    r"telescopic": "modeling.configuration_tapered modeling.telescopic_tapered",
    r"rwkv": "surgery.rebuilding modeling.rwkv_tapered",
    r"layers": "modeling.modeling_tapered",
    r"(schedules|tapering)": r"configuration.\1",
    r"(configuration\.)?registration": "families.registration",
    r"configuration\.families": "modeling.family_tapered families.configs families.registration families.lookup",
    r"configuration\.detecting\.survey": "families.survey",
    r"configuration\.detecting(.*)": r"families.detecting\1",
    r"configuration\.own(.*)": r"families.registered\1",
    r"(configuration|conversion|conversion\.cutting)\.neurons": "surgery.experts surgery.neurons",
    r"checkpoint\.own_code": "checkpoint.remote_code",
    r"conversion\.calibration": "conversion.corpora.writing conversion.corpora.text",
    r"conversion\.task": "conversion.corpora.task",
    r"conversion\.lens_fitting": "conversion.lens.fitting",
    r"conversion\.(sizing\.)?measuring": "conversion.sizing.choosing conversion.weighing.streamed",
    r"conversion\.planning": "conversion.sizing.planning",
    r"conversion\.resizing": "conversion.cutting.growing conversion.cutting.resizing",
    r"conversion\.(last_layer|shrinking|surgeon)": r"conversion.cutting.\1",
    r"conversion\.publish": "checkpoint.publish",
    r"(conversion\.exporting|export)\.cutting": "export.one_exit",
    r"conversion\.exporting(.*)": r"export\1",
}


def lazy_names(package: str, homes: dict[str, str]) -> Callable[[str], Any]:
    """A package's `__getattr__`. `homes` leads from a pattern of names to the module that has them."""

    def find(name: str) -> Any:
        for pattern, home in homes.items():
            if re.fullmatch(pattern, name):
                return getattr(importlib.import_module(home, package), name)
        is_public = name.isidentifier() and not name.startswith("_")
        if is_public and importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


class _ReleasedPaths(MetaPathFinder, Loader):
    """Makes a module at an old path, with the names of the modules that replace it."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        for old, new in _MOVED.items():
            match = re.fullmatch(rf"tapered\.{old}", name)
            if match:
                return ModuleSpec(name, self, origin=match.expand(new))
        return None

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        for home in module.__spec__.origin.split():
            vars(module).update(vars(importlib.import_module(f"tapered.{home}")))
        module.__name__ = name


class _AfterImport(MetaPathFinder):
    """Calls `action` when the library `name` has been imported."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name = name
        self.action = action

    def find_spec(self, name: str, *args: Any) -> ModuleSpec | None:
        if name != self.name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, *args)
            if spec is not None:
                if spec.loader is not None:
                    self._call_after(spec.loader)
                return spec
        return None

    def _call_after(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_then_call(module: ModuleType) -> None:
            execute(module)
            self.action()

        loader.exec_module = execute_then_call


def keep_released_paths() -> None:
    """Let programs import the modules of earlier releases under the paths that they had."""
    sys.meta_path.insert(0, _ReleasedPaths())


def after_import(name: str, action: Callable[[], object]) -> None:
    """Call `action` once the library `name` is imported, which may be now."""
    if sys.modules.get(name):
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))
