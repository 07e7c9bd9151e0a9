"""The output of every command: staged, locked, resumable, and never in place as half a checkpoint."""

import contextlib
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from ..aliases import Name
from ..errors import TaperedError

SHARD_SIZE = "5GB"
KEEP = "resume"  # a work folder that holds a folder of this name outlives a failure
_WHOLE = ("finished", "moving")  # and so does a whole result, under these names in turn
_ALWAYS_STALE = ("config.json", "model*.safetensors*")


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


def work_folder(out: Path) -> Path:
    return out.with_name(f".{out.name}.partial")


@contextlib.contextmanager
def staged(out: Path, overwrite: bool, spare: Iterable[str] = ()) -> Iterator[Path]:
    """Lock `out`, and yield a path to write to in a hidden work folder beside it. On success that becomes `out`.

    In a folder that exists, the result replaces all but hidden entries and those that match a pattern in `spare`.
    """
    work, new_parents = work_folder(out), [parent for parent in out.parents if not parent.exists()]
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise TaperedError(f"Another command is writing {out}. Wait for it, or choose another output.") from error
    result, succeeded = work / "result", False
    try:
        _move_in(work, out, ["*"])  # what a run had finished when it was killed
        _clear(work)
        yield result
        if not overwrite and _holds_anything(out):
            aside = result.rename(out.with_name(f"{out.stem}-{uuid.uuid4().hex[:8]}{out.suffix}"))
            raise TaperedError(f"Something else wrote to {out} meanwhile, so the result is in {aside}. Use it there.")
        result.replace(work / _WHOLE[0] if out.is_dir() else out)
        _move_in(work, out, spare)
        succeeded = True
    finally:
        _clear(work)
        lock.release()
        if succeeded or not any((work / name).exists() for name in (KEEP, *_WHOLE)):
            shutil.rmtree(work)
            for parent in itertools.takewhile(lambda parent: not _holds_anything(parent), new_parents):
                parent.rmdir()


def _move_in(work: Path, out: Path, spare: Iterable[str]) -> None:
    """The config goes first and comes last, so that no mixture of two checkpoints loads. It can go on after a kill."""
    finished, moving = (work / name for name in _WHOLE)
    if finished.exists():
        out.mkdir(exist_ok=True)
        for entry in sorted(out.glob("[!.]*"), key=lambda entry: entry.name != "config.json"):
            if any(map(entry.match, _ALWAYS_STALE)) or not any(map(entry.match, spare)):
                remove(entry)
        finished.rename(moving)
    if moving.exists():
        for entry in sorted(moving.iterdir(), key=lambda entry: entry.name == "config.json"):
            remove(out / entry.name)
            shutil.move(entry, out / entry.name)
        moving.rmdir()


def _clear(work: Path) -> None:
    for entry in work.iterdir():
        if entry.name not in (KEEP, *_WHOLE, "lock"):
            remove(entry)


def remove(entry: Path) -> None:
    """Delete a file, a folder or a link, if it is there. What a link points to stays."""
    shutil.rmtree(entry) if entry.is_dir() and not entry.is_symlink() else entry.unlink(missing_ok=True)
