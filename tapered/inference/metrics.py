"""Scores for one answer beside the expected one, from 0 to 1."""

import importlib
import json
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from ..errors import TaperedError, first_line, require
from ..global_effects import importing_from_current_folder

Scorer = Callable[[str, str], float]


def exact(answer: str, expected: str) -> float:
    return float(answer == expected)


def json_by_value(answer: str, expected: str) -> float:
    """The order of keys, white space and the spelling of numbers do not count. Text that is no JSON must be equal."""
    try:
        return float(_json_value(answer) == _json_value(expected))
    except (ValueError, ArithmeticError, RecursionError):
        return exact(answer, expected)


def _json_value(text: str) -> Any:
    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)  # wrapped, since to Python 1 equals true

    return json.loads(text, parse_int=number, parse_float=number, parse_constant=lambda name: (name,))


def chrf(answer: str, expected: str) -> float:
    """sacrebleu's chrF over 100. It gives two empty texts 0, and they agree."""
    if answer == expected:
        return 1.0
    return require("sacrebleu", extra="chrf").sentence_chrf(answer, [expected]).score / 100


_BUILT_IN: dict[str, Scorer] = {"exact": exact, "json": json_by_value, "chrf": chrf}
_TITLES = {"exact": "exact match", "json": "JSON match", "chrf": "chrF"}


class Metric:
    """From a built-in's name, from "module:function", or from a function of an answer and the expected one."""

    def __init__(self, given: str | Scorer) -> None:
        if callable(given):
            self.name = f"{given.__module__}:{getattr(given, '__name__', type(given).__name__)}"
            self._scorer = given
        elif str(given).casefold() in _BUILT_IN:
            self.name = given.casefold()
            self._scorer = _BUILT_IN[self.name]
        else:
            self.name = given
            self._scorer = _imported(given)
        if self._scorer is chrf:
            require("sacrebleu", extra="chrf")

    @property
    def title(self) -> str:
        return _TITLES.get(self.name, f"score by {self.name}")

    @property
    def is_exact(self) -> bool:
        return self._scorer is exact

    def of_row(self, answers: Sequence[str], expected: Sequence[str]) -> float:
        """A chat with several answers gets the lowest of their scores. White space at the ends never counts."""
        return min(self._of_answer(one.strip(), other.strip()) for one, other in zip(answers, expected, strict=True))

    def _of_answer(self, answer: str, expected: str) -> float:
        try:
            score = self._scorer(answer, expected)
        except Exception as error:  # a user's function can raise anything
            raise TaperedError(
                f"The metric {self.name} failed on the answer {answer!r:.80}: {type(error).__name__}: "
                f"{first_line(error)} Make it return 0 for an answer that it cannot read."
            ) from error
        if not isinstance(score, Real | np.bool_) or not 0 <= float(score) <= 1:
            raise TaperedError(f"The metric {self.name} returned {score!r:.60}. Make it return a number from 0 to 1.")
        return float(score)


def _imported(name: object) -> Scorer:
    found = re.fullmatch(r"(\w[\w.]*):(\w+)", str(name))
    if not found:
        raise TaperedError(f"metric is {name!r:.80}. Give {', '.join(_BUILT_IN)}, or your own as module:function.")
    module_name = found[1].removesuffix(".py")
    try:
        with importing_from_current_folder():
            module = importlib.import_module(module_name)
    except Exception as error:  # a user's module can raise anything
        raise TaperedError(
            f"Cannot import the metric's module {module_name}: {first_line(error)} "
            "Put it in the current folder or on PYTHONPATH, and check that it runs."
        ) from error
    function = getattr(module, found[2], None)
    if not callable(function):
        raise TaperedError(f"The module {module_name} has no function {found[2]}. Define {found[2]}(answer, expected).")
    return function
