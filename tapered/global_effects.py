"""All that this package changes in other libraries and in the process, each with its reason.

The code that checkpoints ship has its own such file, `modeling/global_effects_tapered.py`. The import hooks are in
`importing.py`, and the command line sets its own process's signals and warnings.

Libraries are imported where they are used, because importing transformers or PEFT is what calls these functions.
"""

import contextlib
import csv
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# For the families that PEFT does not list: its choice for Llama, and the same projections when they are fused.
_FALLBACK_LORA_TARGETS = ["q_proj", "v_proj", "qkv_proj"]
_FSDP_LOADING = "FSDP_CPU_RAM_EFFICIENT_LOADING"
_LONGEST_CELL = 2**31 - 1


def register_model_type(config_class: Any) -> None:
    """Let `AutoConfig` find this class by its model type, so that no checkpoint's code has to run."""
    import transformers

    transformers.AutoConfig.register(config_class.model_type, config_class, exist_ok=True)


def register_model(auto_class: str, config_class: type, model_class: type) -> None:
    """Let the Auto class of this name build `model_class` for such a config."""
    import transformers

    getattr(transformers, auto_class).register(config_class, model_class, exist_ok=True)


def register_peft_targets(model_types: Iterable[str]) -> None:
    """Each of PEFT's methods finds its default targets by model type. A tapered type gets its stock family's."""
    from peft.tuners.adaption_prompt.config import TRANSFORMERS_MODEL_CONFIG
    from peft.utils import constants

    tables = [table for name, table in vars(constants).items() if name.startswith("TRANSFORMERS_MODELS_TO_")]
    lora_targets = constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
    for model_type in model_types:
        for table in (*tables, TRANSFORMERS_MODEL_CONFIG):
            if model_type in table:
                table[f"tapered_{model_type}"] = table[model_type]
        lora_targets.setdefault(f"tapered_{model_type}", _FALLBACK_LORA_TARGETS)


@contextlib.contextmanager
def weights_in_every_process() -> Iterator[None]:
    """Under FSDP, accelerate has only the first process load weights. Every process needs the teacher's."""
    before = os.environ.get(_FSDP_LOADING)
    os.environ[_FSDP_LOADING] = "false"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_FSDP_LOADING, None)
        else:
            os.environ[_FSDP_LOADING] = before


@contextlib.contextmanager
def loading_to_numbered_cpu() -> Iterator[None]:
    """On several CPU processes, transformers 5.17 loads the optimiser to "cpu:0", which `torch.load` does not know."""
    from torch import serialization

    def tag_nothing(storage: Any) -> None:
        return None

    def leave_on_cpu(storage: Any, place: str) -> Any:
        return storage if place == "cpu:0" else None

    entry = (11, tag_nothing, leave_on_cpu)  # just after torch's own rule for "cpu", whose priority is 10
    serialization.register_package(*entry)
    try:
        yield
    finally:
        serialization._package_registry.remove(entry)


class _Quiet:
    """transformers' logging is the whole process's. So the first caller changes it, and the last one puts it back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        from transformers import logging

        late = {"delay": 5, "leave": False, "mininterval": 0.2 if sys.stderr.isatty() else 10}
        with self._lock:
            if not self._callers:
                self._undo.callback(logging.set_verbosity, logging.get_verbosity())
                logging.set_verbosity_error()
                earlier_hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | late))
                self._undo.callback(logging.set_tqdm_hook, earlier_hook)
            self._callers += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._undo.close()


_QUIET = _Quiet()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers' notices, which are handled here or are only noise, and its bars unless they last."""
    with _QUIET:
        yield


@contextlib.contextmanager
def without_hub_bars() -> Iterator[None]:
    """The Hub's client would draw a bar for each of a checkpoint's small files."""
    from huggingface_hub.utils import disable_progress_bars

    with disable_progress_bars():
        yield


@contextlib.contextmanager
def importing_from_current_folder() -> Iterator[None]:
    """An installed command does not look there, as `python -m` does, and that is where a user's metric is."""
    folder = os.getcwd()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def allow_long_csv_cells() -> None:
    """The csv module has one limit on cells for the whole process, and it would refuse a long document."""
    csv.field_size_limit(_LONGEST_CELL)


def register_attention(name: str, function: Callable[..., object]) -> None:
    """transformers finds an attention function only by its name. A model uses it only while its config names it."""
    from transformers import AttentionInterface

    AttentionInterface.register(name, function)
