"""Writes a registered family's module, and imports it in a package of its own beside the user's files."""

import atexit
import hashlib
import importlib
import itertools
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.modeling_layers import GradientCheckpointingLayer

from ... import modeling
from ..detecting.layout import Layout
from ..detecting.writing import scaling_formula
from .bundling import FAMILY_MODULE, Bundle
from .contract import Classes, Traits

_SHARED = "capping configuration detected dwa heads lens modeling registered telescopic".split()  # noqa: SIM905
_numbers = itertools.count(1)
_FAMILY = '''\
"""{prefix} with a width for each layer, DWA and exits."""

from transformers import GenerationMixin

{imports}
from .capping_tapered import soft_cap
from .detected_tapered import OlderHeadMixin, OlderLayerMixin, OlderModelMixin
from .heads_tapered import TaperedCausalLMMixin
from .modeling_tapered import TaperedLayerMixin
from .registered_tapered import ConfigDefaults, CountingMixin, RegisteredConfigMixin, RegisteredFamily
from .registered_tapered import RegisteredHeadMixin, RegisteredMixin, RegisteredModelMixin, StatesMixin

if False:  # transformers copies the files that are named in this form
{listed}


class _Layer({layer_mixin}):
    returned = {layout.returned}


class Tapered{prefix}Config(RegisteredConfigMixin, {config}, ConfigDefaults):
    family = RegisteredFamily(
        {model_type!r}, {prefix!r}, stock_settings={config}, stock_body={body}, stock_head={head},
        layers={layout.layers!r}, final_norm={layout.final_norm!r}, layer_mixin=_Layer,
        mlp_name={layout.mlp.name!r}, projections={projections!r}, scale_logits={scaling},
        has_cache={has_cache}, code_hash={code_hash!r}, requires={requires!r}, hints={{{hints}}},
    )


{layers}


class Tapered{prefix}Model(RegisteredMixin, RegisteredModelMixin, StatesMixin, {older_model}{body}):
    supports_gradient_checkpointing = {checkpoints}


class Tapered{prefix}ForCausalLM(
    RegisteredHeadMixin, TaperedCausalLMMixin, StatesMixin, CountingMixin, {older_head}{head}, GenerationMixin
):
    supports_gradient_checkpointing = {checkpoints}
'''


def family_source(bundle: Bundle, classes: Classes, layout: Layout, traits: Traits, hints: dict[str, Any]) -> str:
    aliases: dict[tuple[str, str], str] = {}

    def named(thing: Any) -> str:
        return f"{aliases.setdefault(bundle.home_of(thing), f'stock_{len(aliases)}')}.{thing.__name__}"

    is_older = bool(layout.returned) or not (layout.passes_keywords and traits.head_passes_keywords)
    written = {name: named(value) if callable(value) else repr(value) for name, value in hints.items()}
    parts = {role: named(kind) for role, kind in classes._asdict().items()}
    layers = "\n".join(f"class {kind.__name__}(_Layer, {named(kind)}): ..." for kind in layout.layer_classes)
    return _FAMILY.format(
        **parts,
        prefix=classes.body.__name__.removesuffix("Model"),
        model_type=classes.config.model_type,
        imports="\n".join(
            f"{f'from {package} ' * bool(package)}import {name} as {alias}"
            for (package, name), alias in aliases.items()
        ),
        listed="\n".join(f"    from .{name} import __name__" for name in bundle.sources),
        layout=layout,
        layers=layers,
        layer_mixin="OlderLayerMixin" if is_older else "TaperedLayerMixin",
        older_model="OlderModelMixin, " * is_older,
        older_head="OlderHeadMixin, " * is_older,
        projections=(*layout.mlp.inputs, layout.mlp.output),
        scaling=written.get("scale_logits", f"lambda logits, config: {scaling_formula(classes.head)}"),
        has_cache=traits.has_cache,
        code_hash=hashlib.sha256("".join(sorted(bundle.sources.values())).encode()).hexdigest()[:16],
        requires=tuple(sorted(bundle.requires)),
        hints=", ".join(f"{name!r}: {text}" for name, text in written.items()),
        # A model that wraps its layers in a checkpoint itself would run DWA twice.
        checkpoints=all(issubclass(kind, GradientCheckpointingLayer) for kind in layout.layer_classes),
    )


def new_package(folder: Path) -> str:
    """The name of a new package of the files in `folder`."""
    name = f"_tapered_family_{next(_numbers)}"
    sys.modules[name] = package = ModuleType(name)
    package.__path__ = [str(folder)]
    return name


def imported(bundle: Bundle, source: str) -> ModuleType:
    """The folder is what a save copies from. Its files stand for modules that are loaded, which are used as they are,
    so the tapered classes derive from the user's own."""
    folder = Path(tempfile.mkdtemp(prefix="tapered-family-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    package = new_package(folder)
    for name in (f"{stem}_tapered" for stem in _SHARED):
        sys.modules[f"{package}.{name}"] = shared = importlib.import_module(f"{modeling.__name__}.{name}")
        shutil.copyfile(str(shared.__file__), folder / f"{name}.py")
    sys.modules |= {f"{package}.{name}": sys.modules[own] for own, name in bundle.names.items() if own in sys.modules}
    for name, text in (bundle.sources | {FAMILY_MODULE: source}).items():
        (folder / f"{name}.py").write_text(text, encoding="utf-8", newline="\n")
    return importlib.import_module(f"{package}.{FAMILY_MODULE}")
