"""The files of a checkpoint, in a folder or on the Hub.

transformers takes a file that it could not fetch for one that does not exist. So files are fetched here, from one
commit and by its listing, and transformers is only ever given a whole local folder.
"""

import contextlib
import glob
import json
import os
import re
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import get_cached_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors import SafetensorError, safe_open

from ..aliases import Name
from ..errors import TaperedError, first_line
from ..global_effects import without_hub_bars
from .contents import ADAPTER_CONFIG, CONFIG, WEIGHT_ENTRIES, file_names, matching

HUB_NAME = r"\w[\w.-]*(/[\w.-]+)?"


class Repository:
    """Making one finds the config. `name` may also be a config file, which then is all that there is."""

    def __init__(self, name: Name, revision: str | None = None, subfolder: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TaperedError(f"This takes a folder or a Hub name, not a {type(name).__name__}. Save the model first.")
        self.name = os.fspath(name)
        self.revision = revision
        self.is_local = os.path.exists(name)
        self.subfolder = PurePosixPath(subfolder or "")
        if self.subfolder.is_absolute() or ".." in self.subfolder.parts:
            raise TaperedError(f"subfolder is {subfolder!r}. Give a folder within {name}.")
        if self.is_local and revision is not None:
            raise TaperedError(
                f"{name} is a local folder, which has no revisions. Drop --revision, or give a Hub name."
            )
        if not self.is_local and not re.fullmatch(HUB_NAME, self.name):
            raise TaperedError(f"There is no folder {self.name!r}. Give a checkpoint's folder or its Hub name.")
        self._listing: list[str] | None = None
        self.root = Path(name) if self.is_local else self._download([CONFIG], self.subfolder)
        self.folder = self.root / self.subfolder
        if not self.is_local:
            self.revision = self.root.name  # the commit, so that every later file comes from the same one
            with contextlib.suppress(CachedRepoTreeNotFoundError):
                self._listing = [file.path for file in get_cached_repo_tree(self.name, revision=self.revision)]

    @classmethod
    def of(cls, name: "Name | Repository") -> "Repository":
        return name if isinstance(name, Repository) else cls(name)

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder.parts else self.name

    def names(self, at_root: bool = False) -> list[str]:
        place = PurePosixPath() if at_root else self.subfolder
        if self._listing is None:
            return file_names(self.root / place)
        paths = map(PurePosixPath, self._listing)
        return [str(path.relative_to(place)) for path in paths if path.is_relative_to(place)]

    def fetch(self, pattern: str, decisive: Collection[str] | None = None, at_root: bool = False) -> dict[str, Path]:
        """Every file whose name matches.

        A cache that transformers filled has no listing. Offline, it will do only if it knows of each `decisive` file
        whether that exists.
        """
        place = PurePosixPath() if at_root else self.subfolder
        names = matching(pattern, self.names(at_root))
        if self._listing is not None and names:
            self._download(names, place)
        elif self._listing is None and not self.is_local:
            known = (try_to_load_from_cache(self.name, str(place / n), revision=self.revision) for n in decisive or ())
            if decisive is None or not all(known):
                raise TaperedError(
                    f"The Hub cannot be reached, and the cache may lack files of {self}, such as its licence or chat "
                    "template. Run this once with a network, or to take the cache as it is, give " + str(self.folder)
                )
        if broken := [name for name in names if not (self.root / place / name).exists()]:
            raise TaperedError(f"{broken[0]} in {self} is a link to nothing. Copy or download the checkpoint again.")
        return {name: self.root / place / name for name in names}

    def fetch_weights(self) -> None:
        names = self.names()
        if ADAPTER_CONFIG in names:
            raise TaperedError(
                f"{self} holds a PEFT adapter ({ADAPTER_CONFIG}), so it is unclear which model is meant. Save the "
                "result of PEFT's merge_and_unload, or for the base alone move the adapter's files away."
            )
        entries = [name for name in WEIGHT_ENTRIES if name in names]
        if not entries:
            cause = "" if self.is_local or self._listing else " from the cache, and the Hub cannot be reached"
            raise TaperedError(f"The weights of {self} are missing{cause}. Download or save the checkpoint again.")
        files = [entries[0], *self._shards(entries[0])]
        if lacking := sorted(set(files) - set(names)):
            raise TaperedError(f"The weights file {lacking[0]} of {self} is missing. Download or save it again.")
        if entries[:2] == list(WEIGHT_ENTRIES[:2]) and set(self._shards(entries[1])) & set(names) - set(files):
            warnings.warn(
                f"{self} holds two sets of weights. {files[0]} is read, and the shards are not.", stacklevel=1
            )
        self.fetch("|".join(map(re.escape, files)), decisive=())

    def tensor_names(self) -> list[str]:
        """As far as that needs no download of the weights."""
        single, index = WEIGHT_ENTRIES[:2]
        if (self.folder / single).is_file():
            with contextlib.suppress(SafetensorError), safe_open(self.folder / single, "pt") as file:
                return list(file.keys())
        return [
            name
            for path in self.fetch(re.escape(index), decisive=()).values()
            for name in read_json(path).get("weight_map", ())
        ]

    def _shards(self, entry: str) -> list[str]:
        if not entry.endswith(".json"):
            return []
        index = read_json(self.fetch(re.escape(entry), decisive=())[entry])
        return sorted(set(index.get("weight_map", {}).values()))

    def _download(self, names: list[str], place: PurePosixPath) -> Path:
        patterns = [glob.escape(str(place / name)) for name in names]
        are_large = any(name.endswith((".safetensors", ".bin")) for name in names)
        with self._explained(), contextlib.nullcontext() if are_large else without_hub_bars():
            return Path(snapshot_download(self.name, revision=self.revision, allow_patterns=patterns))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the transport's error classes differ between client versions
            cause = error.__cause__ if isinstance(error.__cause__, HfHubHTTPError) else error
            if isinstance(cause, GatedRepoError):
                message = f"{self.name} is gated. Accept its terms on the Hub, and run `hf auth login`."
            elif isinstance(cause, RevisionNotFoundError):
                message = f"{self.name} has no revision {self.revision!r}. Give a branch, a tag or a commit."
            elif isinstance(cause, RepositoryNotFoundError | HFValidationError):
                message = f"There is no folder or Hub model {self.name!r}. Check the name, or log in if it is private."
            elif isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403):
                message = f"The Hub refused your token for {self.name}: {first_line(cause)} Run `hf auth login`."
            elif isinstance(cause, OSError) and cause.errno:  # of the cache's disk
                raise
            else:
                message = f"{self.name} is no local folder, and cannot be fetched from the Hub: {first_line(cause)} "
                message += "Check the name and the network, and try again."
            raise TaperedError(message) from error


def read_json(path: Path) -> dict[str, Any]:
    """transformers passes over some files that it cannot parse, so they are checked here."""
    try:
        fields = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise TaperedError(f"{path} is not UTF-8 JSON: {first_line(error)} Correct it.") from error
    if not isinstance(fields, dict):
        raise TaperedError(f"{path} holds no JSON object. Correct it.")
    return fields


def update_json(path: Path, changes: dict[str, Any], removed: Collection[str] = ()) -> None:
    """Change some entries of a JSON file, and keep the others."""
    fields = {name: value for name, value in (read_json(path) | changes).items() if name not in removed}
    path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
