"""Uploads a checkpoint's files to the Hub, in one commit."""

import contextlib
import json
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id

from ..aliases import Name
from ..errors import TaperedError, first_line
from .card import with_name
from .contents import ADAPTER_CONFIG, CARD, CONFIG, HISTORY, checkpoint_files, file_names, loaded_files, recorded_papers
from .history import public_name, read_history
from .loading import load_model, read_config
from .repository import read_json

_LOG_IN = "Run `hf auth login`, or set HF_TOKEN to a token that can write."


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
        return  # a mirror need not offer this call, and `open_repository` will tell
    except Exception as error:  # the transport's error classes differ between client versions
        raise TaperedError(f"Cannot reach the Hub: {first_line(error)} Check the network.") from error
    if not _can_write(account.get("auth", {}).get("accessToken", {})):
        raise TaperedError(f"Your Hub token can only read. {_LOG_IN}")


def _can_write(token: dict[str, Any]) -> bool:
    if token.get("role") != "fineGrained" or "fineGrained" not in token:
        return token.get("role") != "read"
    return any("write" in right for scope in token["fineGrained"].get("scoped", ()) for right in scope["permissions"])


def open_repository(repo: str, private: bool) -> Any:
    """Create the repository if need be, and see that the Hub would take an upload. Returns its address."""
    api = HfApi()
    with _explained(
        f"The Hub will not take an upload to {repo}", "Check the name, and that your token can write there."
    ):
        url = api.create_repo(repo, private=private or None, exist_ok=True)
        # `create_repo` leaves an existing repository's visibility as it is, and passes over a refusal to write to it.
        is_public = private and not api.model_info(url.repo_id).private
        api.preupload_lfs_files(url.repo_id, [CommitOperationAdd(CONFIG, b"{}")])
    if is_public:
        raise TaperedError(f"{repo} already exists and is public. Make it private, or choose another name.")
    return url


def push(folder: Name, repo: str, private: bool = False, trust_remote_code: bool = False) -> str:
    """Upload a checkpoint, creating the repository if need be, and return its address.

    Only a checkpoint's files go up. Those of an earlier one are removed there, and all others stay.

    Args:
        folder: The checkpoint, which is not changed.
        repo: The repository's name, such as "user/model".
        private: Make a new repository private, and refuse a public one.
        trust_remote_code: Run the code that the checkpoint carries, which only a registered family needs.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise TaperedError(f"There is no folder {str(folder)!r}. Give the output of tapered convert or train.")
    check_login(repo)
    files = sorted(checkpoint_files(file_names(folder)))
    _check_checkpoint(folder, files, trust_remote_code)
    tops = {name.partition("/")[0] for name in files}
    others = sorted(entry.name for entry in folder.glob("[!.]*") if entry.name not in tops)
    if others:
        print(f"Not uploaded, as no part of a checkpoint: {', '.join(others)[:300]}", file=sys.stderr)

    api = HfApi()
    url = open_repository(repo, private)
    with _explained("The upload failed", f"The checkpoint is safe in {folder}. Retry with `tapered push`."):
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            CommitOperationAdd(name, _content(folder / name, url.repo_id)) for name in files
        ]
        operations += map(CommitOperationDelete, sorted(_earlier_checkpoint(api, url.repo_id) - set(files)))
        api.create_commit(url.repo_id, operations, commit_message="Upload tapered checkpoint")
    return str(url)


def _check_checkpoint(folder: Path, files: list[str], trust_remote_code: bool) -> None:
    """What does not load here will not load for anyone."""
    steps = read_history(folder / HISTORY) if HISTORY in files else []
    if not steps or steps[-1].options.get("format", "transformers") == "transformers":  # another runtime's does not
        config = read_config(folder, trust_remote_code=trust_remote_code)
        if ADAPTER_CONFIG not in files:
            load_model(folder, config=config)
    if steps and not steps[-1].describes(folder):
        warnings.warn(
            f"The weights in {folder} changed after its card was written, so its figures are stale. For a card that "
            "says so, push the result of `tapered convert --schedule keep`.",
            stacklevel=1,
        )


@contextlib.contextmanager
def _explained(problem: str, fix: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise TaperedError(f"{problem}: {first_line(error)} {fix}") from error


def _content(file: Path, repo: str) -> Path | bytes:
    if file.name == CARD:
        return with_name(file.read_text(encoding="utf-8-sig"), repo).encode()
    fields = read_json(file) if file.name == ADAPTER_CONFIG else {}
    if fields.get("base_model_name_or_path"):
        fields["base_model_name_or_path"] = public_name(fields["base_model_name_or_path"])
        return json.dumps(fields, indent=2).encode()
    return file


def _earlier_checkpoint(api: HfApi, repo: str) -> set[str]:
    try:
        names = api.list_repo_files(repo)
    except HfHubHTTPError as error:
        if error.response.status_code == 404:  # no commit yet
            return set()
        raise
    history = Path(api.hf_hub_download(repo, HISTORY)) if HISTORY in names else None
    return loaded_files(names) | recorded_papers(history) & set(names)
