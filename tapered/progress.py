"""Progress bars, on standard error."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress(title: str, steps: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar with the time left. A log file gets a line now and then, not every redraw."""
    return tqdm(steps, desc=title, mininterval=0.2 if sys.stderr.isatty() else 10, **options)
