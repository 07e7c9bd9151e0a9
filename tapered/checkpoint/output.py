"""The output of every command: staged, locked, resumable, and never in place as half a checkpoint."""

import contextlib
import filecmp
import gc
import itertools
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..aliases import Name
from ..errors import TaperedError
from .contents import (
    CONFIG,
    HISTORY,
    LEGAL,
    WEIGHTS,
    file_names,
    loaded_files,
    matching,
    recorded_papers,
    recorded_report,
)

SHARD_SIZE = "5GB"
JOB = ".job.json"  # marks a folder as a training run's
KEEP = "resume"  # a work folder that holds a folder of this name outlives a failure
_WHOLE = "finished"  # and so does one that holds a whole result, under this name
_WHOLE_JOB = "finished.json"  # what was asked of the run that left it
_STILL_WANTED = "wanted"
_INNER_WORK = ".tapered.partial"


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
        if not overwrite and not (work_folder(path) / _WHOLE).exists():
            _refuse_if_used(path, out)
    written_to = [existing_parent(work_folder(path))]
    if path.is_dir():
        written_to.append(path)
    for folder in written_to:
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise TaperedError(f"Cannot write {out}: {folder} is not a writable folder. Choose another output.")
    return path


def _holds_anything(path: Path) -> bool:
    entries = path.iterdir() if path.is_dir() else ()
    return path.is_file() or any(entry.name not in (_INNER_WORK, "lost+found") for entry in entries)


def _refuse_if_used(path: Path, out: Name) -> None:
    if _holds_anything(path):
        state = "exists" if path.is_file() else "holds files"
        raise TaperedError(f"The output {out} already {state}. Choose another, or pass --overwrite.")


def existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def work_folder(out: Path) -> Path:
    """Beside `out`, unless that is a mount: in a container, nothing else may be writable, or outlive it."""
    is_apart = out.is_dir() and (os.path.ismount(out) or not os.access(out.parent, os.W_OK))
    return out / _INNER_WORK if is_apart else out.with_name(f".{out.name}.partial")


def as_argument(name: Name) -> str:
    """A path for a command that is printed, which could not be taken for an option."""
    path = str(Path(name))
    return f"./{path}" if path.startswith("-") else path


def _share_weights(result: Path, like: Path) -> None:
    """safetensors writes files that only their owner can read. They get what the umask gave the folder `like`."""
    for file in result.rglob("*.safetensors"):
        with contextlib.suppress(OSError):  # some file systems have no modes
            file.chmod(like.stat().st_mode & 0o666)


@contextlib.contextmanager
def staged(out: Path, overwrite: bool, is_resumed: bool = False, job: dict[str, Any] | None = None) -> Iterator[Path]:
    """Lock `out`, and yield a path to write to in a hidden work folder. On success that becomes `out`.

    In a folder that exists it replaces the files of the same names, and if it is a checkpoint, an earlier one's.
    `job` says what was asked for, so that a result which an earlier run left is not taken for this one's.
    """
    work = work_folder(out)
    new_parents = [parent for parent in out.parents if not parent.exists()]
    asked = json.dumps(job, sort_keys=True)
    work.mkdir(parents=True, exist_ok=True)
    lock = FileLock(work / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout as error:
        raise TaperedError(f"Another command is writing {out}. Wait for it, or choose another output.") from error
    result = work / "result"
    try:
        if (work / _WHOLE).exists():
            is_same_job = (work / _WHOLE_JOB).is_file() and (work / _WHOLE_JOB).read_text() == asked
            _move_in(work / _WHOLE, out)
            _forget_work(work)
            if not is_same_job and (is_resumed or not overwrite):
                raise TaperedError(
                    f"An earlier run with other options had finished, and its result is now in {out}. "
                    "For these options, choose another output, or pass --overwrite."
                )
            if is_resumed or not overwrite:
                raise TaperedError(f"An earlier run had finished, and its result is now in {out}. Use it.")
        if not overwrite:
            _refuse_if_used(out, out)
        _clear(work)
        yield result
        _share_weights(result, like=work)
        if not overwrite and _holds_anything(out):
            aside = result.rename(work.with_name(f"{out.stem}-{uuid.uuid4().hex[:8]}{out.suffix}"))
            raise TaperedError(f"Something else wrote to {out} meanwhile, so the result is in {aside}. Use it there.")
        (work / _WHOLE_JOB).write_text(asked)
        result.rename(work / _WHOLE)
        try:
            _move_in(work / _WHOLE, out)
        except OSError as error:
            fix = f"It is safe in {work / _WHOLE}, and the same command will finish the move."
            raise TaperedError(f"Cannot move the result to {out}: {error.strerror}. {fix}") from error
        _forget_work(work)
    finally:
        with contextlib.suppress(OSError):  # a failure's traceback can hold files open. The next run clears them
            _clear(work)
        lock.release()
        if {entry.name for entry in work.glob("*")} <= {"lock"}:
            with contextlib.suppress(OSError):  # another command has just begun there
                (work / "lock").unlink(missing_ok=True)
                work.rmdir()
                for parent in itertools.takewhile(lambda parent: not _holds_anything(parent), new_parents):
                    parent.rmdir()


def keep_work(out: Path) -> None:
    """Within `staged`, let what a run could resume from outlive its success, this once."""
    (work_folder(out) / KEEP / _STILL_WANTED).touch()


def _forget_work(work: Path) -> None:
    is_wanted = (work / KEEP / _STILL_WANTED).exists()
    remove(work / KEEP / _STILL_WANTED if is_wanted else work / KEEP)


def _move_in(result: Path, out: Path) -> None:
    """The old config is removed first, and the new one put in last, so that no mixture of two checkpoints loads.

    `result` stays whole until the end, so after a kill this can simply be done again.
    """
    if result.is_file() or not out.exists():
        shutil.move(result, out)
        return
    if (result / CONFIG).exists():
        _make_room(result, out)
    files = (file.relative_to(result) for file in result.rglob("*") if file.is_file())
    for file in sorted(files, key=lambda file: file == Path(CONFIG)):
        (out / file).parent.mkdir(exist_ok=True)
        (out / file).unlink(missing_ok=True)  # a copy between disks would write through a link
        twin = result.with_name("moving")
        remove(twin)
        try:
            os.link(result / file, twin)
        except OSError:  # a file system with no hard links
            shutil.copyfile(result / file, twin)
        shutil.move(twin, out / file)
    remove(result.rename(result.with_name("moved")))


def _make_room(result: Path, out: Path) -> None:
    """Remove an earlier checkpoint. A file that is in the way, and may be the user's own, is only renamed."""
    old = file_names(out)
    new = file_names(result)
    is_checkpoint = bool(matching(WEIGHTS, old))
    ours = recorded_papers(out / HISTORY) | recorded_report(out / HISTORY)
    ours |= loaded_files(old) if is_checkpoint else set()
    stale_legal = matching(LEGAL, old) if is_checkpoint and HISTORY not in old else ()  # from an unknown source
    for name in sorted({*loaded_files(old), *stale_legal, *set(old) & set(new)} - ours):
        if name not in new or not filecmp.cmp(out / name, result / name, shallow=False):
            candidates = (out / f"{name}.{number}.old" for number in itertools.count(1))
            aside = next(path for path in candidates if not path.exists())
            (out / name).rename(aside)
            print(f"{name} was in the way, and is kept as {aside.name}.", file=sys.stderr)
    for name in sorted({*ours, JOB}, key=lambda name: (name != CONFIG, name == HISTORY)):
        (out / name).unlink(missing_ok=True)


def _clear(work: Path) -> None:
    kept = [KEEP, "lock", _WHOLE, _WHOLE_JOB] if (work / _WHOLE).exists() else [KEEP, "lock"]
    for entry in work.iterdir():
        if entry.name not in kept:
            remove(entry)


def remove(entry: Path) -> None:
    """Delete a file, a folder or a link, if it is there. What a link points to stays."""
    if not entry.is_dir() or entry.is_symlink():
        entry.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(entry)
    except OSError:  # Windows and NFS keep a mapped file, and a model that is no longer used may still map one
        gc.collect()
        shutil.rmtree(entry)
