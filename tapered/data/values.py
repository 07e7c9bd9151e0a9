"""A row's values, as they were written. A missing one is never text."""

import ast
import contextlib
import datetime
import decimal
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import TaperedError

_OPENS_NESTED = re.compile(r"""\s*[\[{]\s*[\[{'"]""")


class Cell(str):
    """Text from a table, which has no other way to hold a chat than as JSON."""


class WrittenNumber(float):
    """A number from a JSON file that remembers its digits, so that 19.90 stays 19.90."""

    text: str

    def __new__(cls, text: str) -> "WrittenNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[Any]:
        return (self.text,)

    def __str__(self) -> str:
        return self.text


def parse_json(text: str) -> Any:
    """`json.loads`, with numbers as they were written."""
    return json.loads(text, parse_float=WrittenNumber, parse_constant=WrittenNumber)


def is_missing(value: Any) -> bool:
    """`None`, or the NaN that pandas writes for an empty cell."""
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def is_empty(value: Any) -> bool:
    """Missing, or a text, list or object with nothing in it."""
    return is_missing(value) or (isinstance(value, str | list | dict) and not value)


def leaves(value: Any) -> Iterator[Any]:
    """Every key and every single value in an object or a list, however deep."""
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them, with null for those that it lacks."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def scalar_text(value: Any) -> str:
    """A string itself, and any other single value as JSON spells it."""
    if is_missing(value):
        return ""
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, str | int | float | np.number | decimal.Decimal | datetime.date | datetime.time):
        return str(value)
    fix = "Give a row for each example, or write it as a string." if isinstance(value, list) else "Give it as a string."
    raise TaperedError(f"holds a {type(value).__name__} where text or messages belong. {fix}")


def json_text(value: Any) -> str:
    """One line of JSON, with its numbers as they were written."""
    if isinstance(value, dict):
        entries = [f"{json_text(str(name))}: {json_text(item)}" for name, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(json_text(item) for item in value) + "]"
    if is_missing(value):
        return "null"
    if isinstance(value, str | datetime.date | datetime.time):
        return json.dumps(str(value), ensure_ascii=False)
    return scalar_text(value)


def unpacked(value: Any, name: str) -> Any:
    """A part of a chat that may be held as JSON text, such as its tools."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except json.JSONDecodeError as error:
        raise TaperedError(f"has text that is not JSON in its {name}. Correct it.") from error


def nested(value: Any) -> Any:
    """The list or object that a string holds as JSON, or as pandas writes it. Or else the value itself."""
    if isinstance(value, str) and _OPENS_NESTED.match(value):
        for parse in (parse_json, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(value)
    return value
