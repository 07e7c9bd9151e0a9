"""Writes a family's module, in the form of those in modeling/, and imports it as one of them."""

import atexit
import functools
import importlib.util
import re
import shutil
import sys
import tempfile
from pathlib import Path
from types import ModuleType

import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from ... import modeling
from .layout import Layout, head_scalings

_HEADS = {
    "ForSequenceClassification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "ForTokenClassification": transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    "ForQuestionAnswering": transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING,
}
_DECODER = '''\
"""{prefix} with a width for each layer, DWA and exits."""

import {package}.{file} as stock
from transformers import GenerationMixin
from {config.__module__} import {config.__name__}

from .capping_tapered import soft_cap
from .detected_tapered import DetectedConfigMixin, DetectedFamily, DetectedModelMixin
from .detected_tapered import OlderHeadMixin, OlderLayerMixin, OlderModelMixin, PlainCausalLM
from .heads_tapered import TaperedCausalLMMixin, TaperedHeadMixin
from .modeling_tapered import TaperedLayerMixin


class Tapered{prefix}Config(DetectedConfigMixin, {config.__name__}):
    family = DetectedFamily(
        {config.model_type!r}, {prefix!r}, stock_body=stock.{body.__name__}, layers={layout.layers!r},
        final_norm={layout.final_norm!r}, mlp_name={layout.mlp.name!r}, projections={projections!r},
        scale_logits=lambda logits, config: {scaling},
    )
{extras}
{classes}
'''
_MULTIMODAL = '''\
"""{prefix} around a tapered text decoder."""

import {package}.{file} as stock
from transformers import GenerationMixin
from {config.__module__} import {config.__name__}

from .multimodal_tapered import MultimodalConfigMixin, MultimodalMixin
from .{text_file} import {text.__name__}


class Tapered{prefix}Config(MultimodalConfigMixin, {config.__name__}):
    model_type = {model_type!r}
    text_class, stock_class = {text.__name__}, {config.__name__}
    own_classes = {own_classes!r}

{classes}
'''


def scaling_formula(head: type | None) -> str:
    """An expression in `logits` and `config`."""
    return functools.reduce(lambda inner, formula: formula.format(inner), head_scalings(head).values(), "logits")


def decoder_source(config: type, body: type, head: type | None, layout: Layout, has_positions: bool) -> str:
    prefix, (package, _, file) = body.__name__.removesuffix("Model"), body.__module__.rpartition(".")
    is_older, scaling = bool(layout.returned) or not layout.passes_keywords, scaling_formula(head)
    # Another config of this family may use other kinds of layer.
    defined = (part for part in vars(sys.modules[body.__module__]).values() if isinstance(part, type))
    layers = [
        part for part in defined if GradientCheckpointingLayer in part.__bases__ and "Vision" not in part.__name__
    ]
    mixin, settings = ("OlderLayerMixin", f"returned = {layout.returned}") if is_older else ("TaperedLayerMixin", "...")
    names = dict.fromkeys(layer.__name__ for layer in (*layout.layer_classes, *layers))
    classes = [f"class {name}({mixin}, stock.{name}): {settings}" for name in names]
    classes += [
        f"class Tapered{prefix}Model(DetectedModelMixin, {'OlderModelMixin, ' * is_older}stock.{body.__name__}): ..."
    ]
    if head is None:
        base = next(base.__name__ for base in body.__mro__ if base.__name__.endswith("PreTrainedModel"))
        classes += [
            f"class {prefix}ForCausalLM(PlainCausalLM, stock.{base}, GenerationMixin): body = stock.{body.__name__}"
        ]
    causal = f"{prefix}ForCausalLM" if head is None else f"stock.{head.__name__}"
    causal = f"OlderHeadMixin, {causal}" if is_older else causal
    classes += [f"class Tapered{prefix}ForCausalLM(TaperedCausalLMMixin, {causal}, GenerationMixin): ..."]
    for kind, mapping in () if is_older else _HEADS.items():  # an older one might silently drop exit_depth
        if config in mapping and mapping[config].__module__ == body.__module__:
            classes += [f"class Tapered{prefix}{kind}(TaperedHeadMixin, stock.{mapping[config].__name__}): ..."]
    extras = "" if has_positions else "    max_position_embeddings = 2**20  # it has no limit of its own\n"
    if factors := [formula for name, formula in head_scalings(head).items() if re.search("scaling|multiplier", name)]:
        extras += "    # vLLM applies the head itself, and scales by this.\n"
        extras += f"    logit_scale = property(lambda config: {factors[0].format('1.0')})\n"
    return _DECODER.format(
        prefix=prefix, package=package, file=file, config=config, body=body, layout=layout, scaling=scaling,
        projections=(*layout.mlp.inputs, layout.mlp.output), classes="\n".join(classes),
        extras=extras,
    )  # fmt: skip


def multimodal_source(config: type, text: type, model_type: str, by_auto_class: dict[str, type]) -> str:
    models, prefix = list(dict.fromkeys(by_auto_class.values())), config.__name__.removesuffix("Config")
    package, _, file = models[0].__module__.rpartition(".")
    classes = (
        f"class Tapered{model.__name__}(MultimodalMixin, stock.{model.__name__}"
        f"{', GenerationMixin' * hasattr(model, 'generate')}):\n    config_class = Tapered{prefix}Config\n"
        for model in models
    )
    own = {"AutoConfig": f"Tapered{prefix}Config"} | {auto: f"Tapered{m.__name__}" for auto, m in by_auto_class.items()}
    return _MULTIMODAL.format(
        prefix=prefix, package=package, file=file, config=config, text=text, model_type=model_type, own_classes=own,
        text_file=text.__module__.rpartition(".")[2], classes="\n".join(classes),
    )  # fmt: skip


@functools.cache
def _folder() -> Path:
    """transformers saves a module with the files beside it that it imports, so they must be there."""
    folder = Path(tempfile.mkdtemp(prefix="tapered-families-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file in Path(modeling.__path__[0]).glob("*_tapered.py"):
        shutil.copyfile(file, folder / file.name)
    return folder


def module_name(model_type: str) -> str:
    return f"{modeling.__name__}.{model_type.removeprefix('tapered_').replace('-', '_')}_tapered"


def imported(model_type: str, source: str) -> ModuleType:
    name = module_name(model_type)
    (path := _folder() / f"{name.rpartition('.')[2]}.py").write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
