"""Progress bars, on standard error."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tqdm import tqdm


def progress(title: str, steps: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar with the time left. A log file gets a line now and then, not every redraw."""
    return tqdm(steps, desc=title, mininterval=0.2 if sys.stderr.isatty() else 10, **options)


@contextlib.contextmanager
def waiting(title: str, share_done: Callable[[], float]) -> Iterator[None]:
    """A bar for one long call that reports nothing itself. It appears only if the call lasts."""
    is_over = threading.Event()

    def watch() -> None:
        with progress(title, total=100, unit="%", delay=2, leave=False, miniters=0) as bar:
            while not is_over.wait(1):
                with contextlib.suppress(OSError):  # what it looks at is changing
                    bar.update(min(100, int(100 * share_done())) - bar.n)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
