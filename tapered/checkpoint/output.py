"""Outputs that appear whole or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import TaperedError
from .loading import Name

SHARD_SIZE = "5GB"
KEEP = "resume"  # a work folder that holds a folder of this name outlives a failure


def check_output(out: Name, inputs: Iterable[Name], overwrite: bool, is_file: bool = False) -> Path:
    """Refuse an output that would destroy something, before any work starts. Returns its full path."""
    path = Path(out).resolve()
    for other in inputs:
        if os.path.exists(other) and Path(other).resolve().is_relative_to(path):
            raise TaperedError(f"The output {out} is, or holds, the source {other}. Choose another output.")
    if Path.cwd().is_relative_to(path):
        raise TaperedError(f"The output {out} is, or holds, the current folder. Choose another output.")
    if path.exists():
        if path.is_file() != is_file:
            raise TaperedError(f"The output {out} is a {'folder' if is_file else 'file'}. Choose another output.")
        if is_file and path.suffix.lower() != ".gguf":
            raise TaperedError(f"The output {out} exists, and is no GGUF file to replace. Choose another output.")
        if not overwrite and _holds_anything(path):
            state = "exists" if is_file else "holds files"
            raise TaperedError(f"The output {out} already {state}. Choose another, or pass --overwrite.")
    parent = existing_parent(path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise TaperedError(f"Cannot write {out}: {parent} is not a writable folder. Choose another output.")
    return path


def _holds_anything(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


@contextlib.contextmanager
def staged(out: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a path to write to, inside a hidden work folder beside `out`. On success it is renamed to `out`."""
    work = existing_parent(out) / f".{out.name}.partial"
    work.mkdir(exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise TaperedError(f"Another command is writing {out}. Wait for it, or choose another output.") from error

    result, replaced, succeeded = work / "result", work / "replaced", False
    try:
        if replaced.exists() and not out.exists():  # a run was killed between the two renames below
            replaced.rename(out)
        _clear(work)
        yield result
        out.parent.mkdir(parents=True, exist_ok=True)
        if not overwrite and _holds_anything(out):
            spare = result.rename(out.with_name(f"{out.stem}-{uuid.uuid4().hex[:8]}{out.suffix}"))
            raise TaperedError(f"Something else wrote to {out} meanwhile, so the result is in {spare}. Use it there.")
        if out.is_dir():
            out.rename(replaced)
        result.replace(out)
        succeeded = True
    finally:
        if replaced.exists() and not out.exists():
            replaced.rename(out)
        _clear(work)
        lock.release()
        if succeeded or not (work / KEEP).exists():
            shutil.rmtree(work)


def _clear(work: Path) -> None:
    for entry in work.iterdir():
        if entry.name not in (KEEP, "lock"):
            remove(entry)


def remove(entry: Path) -> None:
    """Delete a file, a folder or a link, if it is there. What a link points to stays."""
    shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink(missing_ok=True)
