"""Uploads a checkpoint folder to the Hub, in one commit."""

import fnmatch
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..aliases import Name
from ..errors import TaperedError, first_line
from .card import with_name
from .loading import load_model

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN to a token that can write."
_NOT_UPLOADED = (".*", "*/.*", "checkpoint-*/*", "runs/*", "*__pycache__*")
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json", "pytorch_model*.bin", "pytorch_model.bin.index.json")


def check_login(repo: str) -> None:
    """Fail now, and not after the long work, if the name or the login is no good. It creates nothing."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise TaperedError(f"{repo!r} is not a Hub repository name. Give one such as user/model.") from error
    if get_token() is None:
        raise TaperedError(f"You are not logged in to the Hub. {_LOG_IN}")
    try:
        account = HfApi().whoami()
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):
            raise TaperedError(f"The Hub refused your login. {_LOG_IN}") from error
        return  # a mirror need not offer this call, and the upload will tell
    except Exception as error:  # the transport's error classes differ between client versions
        raise TaperedError(f"Cannot reach the Hub: {first_line(error)} Check the network.") from error
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        raise TaperedError(f"Your Hub token can only read. {_LOG_IN}")


def push(folder: Name, repo: str, private: bool = False) -> str:
    """Upload a checkpoint, creating the repository if need be, and return its address.

    Args:
        folder: The checkpoint, which is not changed.
        repo: The repository's name, such as "user/model".
        private: Make a new repository private, and refuse a public one.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise TaperedError(f"There is no folder {str(folder)!r}. Give the output of tapered convert or train.")
    check_login(repo)
    load_model(folder)  # what does not load here will not load for anyone
    names = (file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file())
    files = [name for name in names if not _matches(name, _NOT_UPLOADED)]

    api = HfApi()
    try:
        url = api.create_repo(repo, private=private or None, exist_ok=True)
        existing = _remote_files(api, url.repo_id)
        # `create_repo` leaves an existing repository's visibility as it is.
        if private and existing and api.model_info(url.repo_id).private is False:
            raise TaperedError(f"{repo} already exists and is public. Make it private, or choose another name")
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(name, _content(folder / name, url.repo_id)) for name in files
        ]
        # An earlier upload's single weights file would be loaded in preference to these shards.
        stale = [name for name in existing if name not in files and _matches(name, _WEIGHTS)]
        operations += [CommitOperationDelete(name) for name in stale]
        api.create_commit(url.repo_id, operations, commit_message="Upload tapered checkpoint")
    except Exception as error:
        raise TaperedError(
            f"The upload failed: {first_line(error)} The checkpoint is safe in {folder}. Retry with `tapered push`."
        ) from error
    return str(url)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)


def _content(file: Path, repo: str) -> Path | bytes:
    return with_name(file.read_text(encoding="utf-8-sig"), repo).encode() if file.name == "README.md" else file


def _remote_files(api: HfApi, repo: str) -> list[str]:
    try:
        return api.list_repo_files(repo)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:  # no commit yet
            return []
        raise
