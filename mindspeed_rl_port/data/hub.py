"""Every call to the Hugging Face hub. A repository is `owner/name`, or `owner/name@revision`.

Only `pin` asks what a branch or tag means. A commit that is in the cache needs no call at all. The client's
`resolve_revision` will not do: it hides that it fell back on the cache, and never does for a missing token.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import huggingface_hub as client
from huggingface_hub import constants, errors

from mindspeed_rl_port.errors import Note, UserError

Kind = Literal["model", "dataset"]
REPOSITORY = re.compile(r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(?P<revision>\w[\w./-]*))?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_USUAL_FILE = {"model": "config.json", "dataset": "README.md"}
_unanswered: dict[str, str] = {}  # why, by repository. This process then waits for it only once


class HubError(UserError):
    """Neither the hub nor its cache has the files. The message is only the cause, for the caller to place."""


def pin(repository: str, kind: Kind, note: Note = lambda text: None) -> str:
    """`owner/name@commit`. If the hub does not answer, the commit is the one that it last gave."""
    name, revision = _parts(repository)
    if _COMMIT.fullmatch(revision):
        return repository
    ref = _cache(name, kind) / "refs" / revision
    cached = ref.read_text().strip() if ref.is_file() else None
    if commit := _ask_for_commit(name, revision, kind):
        if commit != cached:
            with suppress(OSError):  # the cache may be read-only
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)
        return f"{name}@{commit}"
    if not cached:
        raise HubError(_unanswered[name])
    note(f"{name} comes from the cache, at commit {cached}: the hub did not give it ({_unanswered[name]}).")
    return f"{name}@{cached}"


def download(repository: str, kind: Kind, patterns: Sequence[str]) -> Path:
    """The folder that holds every file that matches a pattern."""
    name, commit = _parts(pin(repository, kind))
    # The client would try a stalled listing six times over. With a copy to fall back on, once is enough.
    has_copy = (_cache(name, kind) / "snapshots" / commit).is_dir()
    if has_copy and name not in _unanswered and cached_listing(f"{name}@{commit}", kind) is None:
        _ask_for_commit(name, commit, kind)
    wanted: dict[str, Any] = {"repo_type": kind, "revision": commit, "allow_patterns": list(patterns)}
    try:
        with _time_limit():
            return Path(client.snapshot_download(name, **wanted, local_files_only=name in _unanswered))
    except Exception as error:  # the client raises its own, its transport's and the system's errors
        if name in _unanswered:
            raise HubError(f"{_unanswered[name]}; and its copy in the cache is incomplete") from error
        raise HubError(_cause(error)) from error


def cached_listing(pinned: str, kind: Kind) -> list[str] | None:
    """All of a commit's files, fetched or not. `download` keeps this list, and older clients did not."""
    name, commit = _parts(pinned)
    try:
        return [file.path for file in client.get_cached_repo_tree(name, repo_type=kind, revision=commit)]
    except errors.CachedRepoTreeNotFoundError:
        return None


def cached_file(repository: str, kind: Kind, file: str) -> Path | None:
    """From the cache alone, with no call to the hub."""
    with suppress(HubError):
        name, revision = _parts(repository)
        if isinstance(path := client.try_to_load_from_cache(name, file, None, revision, kind), str):
            return Path(path)
    return None


def _parts(repository: str) -> tuple[str, str]:
    match = REPOSITORY.fullmatch(repository)
    if not match or ".." in repository or "--" in match["name"]:
        raise HubError("a hub id is owner/name, or owner/name@revision")
    return match["name"], match["revision"] or "main"


def _cache(name: str, kind: Kind) -> Path:
    return Path(constants.HF_HUB_CACHE, f"{kind}s--{name.replace('/', '--')}")


def _ask_for_commit(name: str, revision: str, kind: Kind) -> str | None:
    try:
        with _time_limit():
            commit = client.repo_info(name, repo_type=kind, revision=revision).sha
            # A mirror may name a newer commit than it holds. That of its files is the one that can be had.
            with suppress(errors.HfHubHTTPError):
                file = client.hf_hub_url(name, _USUAL_FILE[kind], repo_type=kind, revision=revision)
                commit = client.get_hf_file_metadata(file).commit_hash or commit
    except errors.RevisionNotFoundError as error:
        raise HubError(f"it has no revision {revision}") from error
    except Exception as error:  # a node may also lack the token with which its cache was filled
        _unanswered[name] = _cause(error)
        return None
    _unanswered.pop(name, None)
    return commit


@contextmanager
def _time_limit() -> Iterator[None]:
    """The client waits for ever on all but downloads, and has no setting for it."""

    def limit(request: Any) -> None:
        limits = request.extensions["timeout"]
        request.extensions["timeout"] = {
            step: limits[step] or constants.HF_HUB_ETAG_TIMEOUT for step in limits
        }

    hooks = client.get_session().event_hooks["request"]
    hooks.append(limit)
    try:
        yield
    finally:
        hooks.remove(limit)


def _cause(error: Exception) -> str:
    """All of the client's lines: the first is only a status code."""
    cause = " ".join(re.sub(r"\(Request ID: .*?\)", "", str(error)).split()).rstrip(".")
    if isinstance(error, errors.GatedRepoError):
        return f"{cause}. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN"
    return cause or type(error).__name__
