"""The error for bad input, and the check of a count."""

from numbers import Integral


class TaperedError(ValueError):
    """A problem the user can fix. The message names the cause and the fix."""


def check_count(name: str, value: object, low: int = 1, high: int | None = None) -> int:
    """Return `value` as an int if it is a whole number within the bounds."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        count = int(value)
        if count >= low and (high is None or count <= high):
            return count
    allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise TaperedError(f"{name} is {value!r}. Give a whole number {allowed}.")
