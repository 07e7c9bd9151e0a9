"""`tapered.register_family`, and the families that it and trusted checkpoints have made."""

import ast
import contextlib
import copy
import importlib
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Unpack, cast

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ... import global_effects
from ...errors import TaperedError
from ...modeling.registered_tapered import RegisteredFamily
from ..building import Authored, build_family
from ..configs import as_family_config
from ..detecting.checks import SelfCheck
from ..detecting.layout import Classes, Hints, find_layout, with_scalings_on
from ..detecting.miniature import miniature_fields, random_model
from ..detecting.trials import Unfit, checking, expect_equal, logits, seeded
from ..packaging import new_package
from ..registration import add_family, register_models
from .bundling import FAMILY_MODULE, Bundle
from .contract import check_behaviour, check_classes, check_fields, check_kinds
from .stressing import check_beyond_the_tiny_copy, warn_of_unlike_first_weights

KNOWN: list[RegisteredFamily] = []  # in the order in which they passed their checks
_passed: set[tuple[int, str]] = set()
_SMALLER = "Give tiny={...}: the config fields with which a small copy of it builds and runs on a few tokens."


def register_family(
    config_class: type[PreTrainedConfig],
    model_class: type[PreTrainedModel],
    causal_lm_class: type[PreTrainedModel],
    **hints: Unpack[Hints],
) -> None:
    """Give your own decoder a width for each layer, DWA, exits, the telescopic loss, conversion and analysis.

    Its parts are found by running a tiny random copy, which must then pass the self-check of any detected family.
    Afterwards every function takes its configs, models and checkpoints, and the Auto classes know them.

    Args:
        config_class: A config with `model_type`, `vocab_size`, `hidden_size` and `num_hidden_layers`.
        model_class: The base model: embeddings, one list of layers that each have an MLP, and a final norm.
        causal_lm_class: That with a language-model head.
        hints: Only where detection fails: the fields of `tapered.families.detecting.layout.Hints`.

    Raises:
        TaperedError: A check failed. The message says what the model must do differently.
    """
    classes = Classes(config_class, model_class, causal_lm_class)
    check_kinds(classes)
    _check_hints(dict(hints))
    check_model_type(config_class)
    family = new_family(classes, dict(hints))
    global_effects.register_model_type(config_class)
    global_effects.register_model("AutoModel", config_class, model_class)
    add_family(family)


def check_model_type(config_class: Any) -> None:
    """Refuse a name that a user's family cannot have."""
    name = config_class.model_type
    if name in CONFIG_MAPPING_NAMES or not re.fullmatch(r"(?!tapered_)[\w.-]+", str(name)):
        raise TaperedError(
            f"{config_class.__name__} has the model_type {name!r}. Give it a one-word name that transformers lacks."
        )


def _check_hints(hints: dict[str, Any]) -> None:
    for name, value in hints.items():
        if name not in Hints.__annotations__:
            raise TaperedError(f"There is no hint {name}. Use: {', '.join(Hints.__annotations__)}.")
        if not _can_be_written(name, value):
            raise TaperedError(f"The hint {name} is {value!r:.60}. See what Hints says of it in the API reference.")


def _can_be_written(name: str, value: Any) -> bool:
    """The family's module holds each hint as source text."""
    if name == "scale_logits":
        return hasattr(value, "__qualname__")
    kinds: dict[str, Any] = {"mlp_inputs": tuple | list, "tiny": dict}
    try:
        return isinstance(ast.literal_eval(repr(value)), kinds.get(name, str))
    except (ValueError, SyntaxError):
        return False


def registered_family(config: PreTrainedConfig) -> RegisteredFamily | None:
    """The checked family of a stock or tapered config, if its classes are a user's."""
    is_tapered = type(config).__module__.endswith(f".{FAMILY_MODULE}")
    given: Any = config.family if is_tapered else None
    stock_class = given.stock_config() if is_tapered else type(config)
    alike = [family for family in KNOWN if family.stock_config() is stock_class]
    if not alike and not is_tapered:
        return None
    stock = config.to_stock() if is_tapered else config
    if not alike:  # transformers loaded it as remote code, which therefore runs already
        return new_family(Classes(stock_class, given.stock_model(), given.stock_head), given.hints, stock)
    family = next((family for family in alike if family is given), alike[-1])
    with _trial(stock_class):
        if (id(family), _key(stock, family.hints)) not in _passed:
            _check(family, stock, _tiny_model(family.stock_head, stock, family.hints))
    return family


def new_family(classes: Classes, hints: dict[str, Any], config: PreTrainedConfig | None = None) -> RegisteredFamily:
    """Detect and check it, at `config` or else the default one. Its name is not registered anywhere."""
    with _trial(classes.config):
        bundle = Bundle(*classes)
        check_classes(classes)
        with checking("its config has defaults", _SMALLER):
            config = classes.config(**hints.get("tiny", {})) if config is None else config
        check_fields(config)
        stock = _tiny_model(classes.head, config, hints)
        with checking("it runs on input_ids alone", "Give every other argument of forward a default."):
            traits = check_behaviour(stock, classes)
        with checking("its layers take what they are passed", "Add **kwargs to their forward, or pass them none."):
            layout = find_layout(stock.base_model, hints)
        authored = Authored(bundle, hints, traits.has_cache, traits.head_passes_keywords)
        with checking("its classes can be subclassed", "Derive them from transformers' classes in the usual way."):
            family = cast(RegisteredFamily, build_family(classes, layout, authored))
        check = _check(family, config, stock)
        _check_alone(check)
    warn_of_unlike_first_weights(stock, check.config)
    KNOWN.append(family)
    global_effects.register_model("AutoModelForCausalLM", classes.config, classes.head)
    register_models(family)
    return family


@contextlib.contextmanager
def _trial(config_class: Any) -> Iterator[None]:
    try:
        with seeded():
            yield
    except Unfit as error:
        raise TaperedError(f"{config_class.model_type} cannot be tapered: {error}. {error.advice}") from error


def _key(config: PreTrainedConfig, hints: dict[str, Any]) -> str:
    return json.dumps(miniature_fields(config) | hints.get("tiny", {}), sort_keys=True, default=str)


def _tiny_model(head: Any, config: PreTrainedConfig, hints: dict[str, Any]) -> PreTrainedModel:
    def built(keeps_sizes: bool) -> PreTrainedModel:
        fields = with_scalings_on(miniature_fields(config, keeps_sizes), head) | hints.get("tiny", {})
        model = random_model(head, type(config)(**copy.deepcopy(fields)))
        model(input_ids=torch.randint(3, model.config.vocab_size, (2, 7)), use_cache=False)
        return model

    with contextlib.suppress(Exception):  # a size with a name of its own may not suit the smaller hidden size
        return built(keeps_sizes=False)
    with checking("a tiny copy of it runs on input_ids", _SMALLER):
        return built(keeps_sizes=True)


def _check(family: RegisteredFamily, config: PreTrainedConfig, stock: PreTrainedModel) -> SelfCheck:
    with checking("its config is made again from to_dict()", "Pass **kwargs on to PreTrainedConfig, and keep them."):
        tapered = as_family_config(stock.config, family)
    check = SelfCheck(stock, tapered)
    check.run()
    check_beyond_the_tiny_copy(stock, tapered)
    _passed.add((id(family), _key(config, family.hints)))
    return check


def _check_alone(check: SelfCheck) -> None:
    """From the saved files alone, as whoever has neither tapered nor the user's modules will load it."""
    advice = "Keep the model's code in Python files that use nothing of tapered and read no other file."
    advice += " If you have edited them since their import, start Python again."
    with checking("its saved code runs by itself", advice), tempfile.TemporaryDirectory() as folder:
        check.mixed.save_pretrained(folder)
        package = new_package(Path(folder))
        try:
            alone = getattr(importlib.import_module(f"{package}.{FAMILY_MODULE}"), type(check.mixed).__name__)
            expect_equal(logits(alone.from_pretrained(folder), check.ids), logits(check.mixed, check.ids))
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
