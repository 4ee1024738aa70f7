"""`hf://org/name[@revision][/path]`: a model on the Hugging Face hub.

A zckpt checkpoint, or a zip of one, is read in ranges from the hub. Any other format is downloaded into
huggingface_hub's cache, whose locks let one process on a machine download a file while the others wait. The token, the
endpoint, the cache and offline mode are huggingface_hub's own settings.
"""

import contextlib
import json
import logging
import os
import posixpath
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias
from urllib.parse import unquote

from zckpt.convert.files.sources import model_files
from zckpt.errors import CheckpointError, CheckpointNotFoundError, UsageError
from zckpt.format.names import MANIFEST, part_key
from zckpt.storage import locate
from zckpt.storage.base import Storage
from zckpt.storage.readonly.storage import ReadOnlyStorage
from zckpt.storage.readonly.unzipping import mentions_a_zip, unzipped, unzipped_run
from zckpt.threads import run_all, thread_count

log = logging.getLogger("zckpt")

_NAME = re.compile(r"(?i:hf)://(?P<repo>[^/@]+(/[^/@]+)?)(@(?P<revision>refs/pr/\d+|[^/]+))?(/(?P<path>.*))?")
_OTHER_KINDS = ("datasets/", "spaces/", "buckets/")
_FORM = "Write it as hf://org/name, with @revision and /path after that if need be"
# One of these in a folder shows a checkpoint that consists of all its files: zckpt's, DCP's or DeepSpeed's.
_WHOLE_FOLDER = re.compile(rf"{MANIFEST}|\.metadata|.*_model_states\.pt")
_LISTING_SECONDS = 30
_LOG_IN = "run `hf auth login`, or set HF_TOKEN"

#: Weights in any format, only a zckpt checkpoint, a run's directory, or the configuration and the tokenizer.
Wanted: TypeAlias = Literal["weights", "checkpoint", "run", "companions"]


@dataclass(frozen=True)
class _Name:
    text: str
    repo: str
    revision: str | None
    #: Of a file or a folder in the repository; empty for its top.
    path: str
    wanted: Wanted


def is_name(text: str) -> bool:
    """Whether a path is meant for the hub, even if pathlib has taken a slash from it."""
    return text.lower().startswith("hf:/")


def locate_on_hub(text: str, wanted: Wanted) -> Storage:
    """A checkpoint's place on the hub, at one commit; or the place in the cache, once what is wanted is there."""
    name = _parse(text, wanted)
    try:
        import huggingface_hub  # noqa: F401
    except ImportError as error:
        raise UsageError(f"{text} needs huggingface_hub. Install zckpt with its `hub` extra.") from error
    try:
        return _find(name)
    except CheckpointError:
        raise
    except Exception as error:  # those of its HTTP library, which differs between versions, come through too
        raise _translated(name, error) from error


def _parse(text: str, wanted: Wanted) -> _Name:
    if "://" not in text:
        raise UsageError(f"{text} looks like a URL that went through pathlib and lost a slash. Pass it as a string.")
    match = _NAME.fullmatch(text)
    if match is None or match["repo"].startswith(_OTHER_KINDS):
        raise UsageError(f"{text} does not name a model on the Hugging Face hub. {_FORM}.")
    parts = [part for part in (match["path"] or "").split("/") if part]
    if {".", ".."} & set(parts):
        raise UsageError(f"{text} has '.' or '..' in its path. {_FORM}.")
    revision = unquote(match["revision"]) if match["revision"] else None
    return _Name(text, match["repo"], revision, "/".join(parts), wanted)


def _find(name: _Name) -> Storage:
    """If the hub cannot be asked, what the cache has must do."""
    from huggingface_hub import HfApi, errors

    try:
        info = HfApi().model_info(name.repo, revision=name.revision, timeout=_LISTING_SECONDS)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:
        snapshot = _cached_snapshot(name)
        if snapshot is None:
            raise
        if not isinstance(error, errors.OfflineModeIsEnabled):
            log.warning("%s is read from the cache, since the hub cannot be asked: %s.", name.text, _summary(error))
        cached = _in_snapshot(name, snapshot)
        return unzipped_run(cached) if name.wanted == "run" else unzipped(cached)
    files = {file.rfilename for file in info.siblings or ()}
    if name.wanted == "run":
        place = _place_at(name, info.sha or name.revision or "main")
        return unzipped_run(place) if mentions_a_zip(place) else place
    if name.wanted != "companions" and info.sha:
        checkpoint = _checkpoint_at(name, info.sha, files)
        if checkpoint is not None:
            return checkpoint
    if name.wanted == "checkpoint":
        raise CheckpointNotFoundError(f"There is no zckpt checkpoint at {name.text}. {_advice(files)}")
    return unzipped(_in_snapshot(name, _download_needed(name, files)))


def _in_snapshot(name: _Name, snapshot: str) -> Storage:
    place = locate(snapshot)
    return place.child(name.path) if name.path else place


def _place_at(name: _Name, commit: str) -> Storage:
    """What is named, to be read in ranges. Its URL has the commit."""
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    from zckpt.storage.readonly.http_client import Address, Client
    from zckpt.storage.readonly.site import Site

    address = Address.parse(hf_hub_url(name.repo, "", revision=commit))
    remedy = f"If the model is gated, ask for access on its page, and {_LOG_IN}"
    site = Site(Client(address, build_hf_headers, remedy), f"hf://{name.repo}@{commit}")
    return ReadOnlyStorage(site, site.join("", name.path))


def _checkpoint_at(name: _Name, commit: str, files: set[str]) -> Storage | None:
    """The zckpt checkpoint or the zip of one that is named, if that is what it is."""
    place = _place_at(name, commit)
    if posixpath.basename(name.path) == MANIFEST:
        return place.parent()
    if posixpath.join(name.path, part_key(0)) in files:
        return place
    if posixpath.join(name.path, MANIFEST) in files and place.holds_checkpoint():
        return place
    if mentions_a_zip(place) and _file_on_the_way(name, files):
        inside = unzipped(place)
        if inside is not place:
            return inside
    return None


def _file_on_the_way(name: _Name, files: set[str]) -> str | None:
    """The file that the path names, or that it leads into, as it may with a zip."""
    return next((file for file in files if f"{name.path}/".startswith(f"{file}/")), None)


def _advice(files: set[str]) -> str:
    folders = [posixpath.dirname(file) or "/" for file in files if posixpath.basename(file) == MANIFEST]
    candidates = folders + [file for file in files if file.endswith(".zip")]
    if candidates:
        return f"Name one of these paths in the repository: {model_files.listed(candidates)}."
    return "Check the path."


def _cached_snapshot(name: _Name) -> str | None:
    """None unless the cache has the file that is named, or weights in the folder."""
    from huggingface_hub import snapshot_download

    with contextlib.suppress(OSError, ValueError, CheckpointNotFoundError):
        snapshot: str = snapshot_download(name.repo, revision=name.revision, local_files_only=True, ignore_patterns="*")
        files = {
            os.path.relpath(os.path.join(folder, file), snapshot)
            for folder, _, inside in os.walk(snapshot)
            for file in inside
        }
        _needed(name, files)
        return snapshot
    return None


def _needed(name: _Name, files: set[str]) -> list[str]:
    """Which of a repository's files to download, the weights first. An index's shards are not among them."""
    names = sorted(posixpath.basename(file) for file in files if posixpath.dirname(file) == name.path)
    if name.wanted == "companions":
        if model_files.CONFIG not in names:
            raise CheckpointNotFoundError(f"{name.text} has no {model_files.CONFIG}. Name a model's folder.")
        return [posixpath.join(name.path, one) for one in names if model_files.is_companion(one)]
    named_file = _file_on_the_way(name, files)
    if named_file is not None:
        return _with_config(named_file, files)
    steps = sorted(file for file in files if file.startswith(posixpath.join(name.path, "step_")))
    if name.wanted == "run" and steps:
        return steps
    chosen = model_files.choose(names, name.text)
    if chosen is not None:
        return _with_config(posixpath.join(name.path, chosen), files)
    if any(map(_WHOLE_FOLDER.fullmatch, names)):
        return sorted(file for file in files if file.startswith(posixpath.join(name.path, "")))
    model_files.explain_lack(names, name.text)
    raise _no_weights(name, names, files)


def _with_config(weights: str, files: set[str]) -> list[str]:
    config = posixpath.join(posixpath.dirname(weights), model_files.CONFIG)
    return [weights, *({config} & files)]


def _no_weights(name: _Name, names: list[str], files: set[str]) -> CheckpointError:
    if not names or any(posixpath.basename(file) == MANIFEST for file in files):
        return CheckpointNotFoundError(f"There is no file or checkpoint at {name.text}. {_advice(files)}")
    return CheckpointNotFoundError(
        f"{name.text} has no weights under a usual name, only {model_files.listed(names)}. Add the path of a file."
    )


def _download_needed(name: _Name, files: set[str]) -> str:
    """All files come from one commit: that of the first, whose download also tells the cache the revision's commit."""
    from huggingface_hub import hf_hub_download

    first, *others = _needed(name, files)
    path: str = hf_hub_download(name.repo, first, revision=name.revision)
    snapshot = path.removesuffix(f"/{first}")
    if model_files.is_index(first):
        shards = {posixpath.normpath(posixpath.join(posixpath.dirname(first), one)) for one in _shards_of(path)}
        others += sorted(shards & files)

    def download_one(file: str) -> None:
        hf_hub_download(name.repo, file, revision=os.path.basename(snapshot))

    run_all(download_one, others, thread_count(remote=True))
    return snapshot


def _shards_of(index_path: str) -> list[str]:
    """What is wrong with an index is for its reader to say."""
    with open(index_path, "rb") as file, contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        return [shard for shard in json.load(file)["weight_map"].values() if isinstance(shard, str)]
    return []


def _translated(name: _Name, error: Exception) -> CheckpointError:
    from huggingface_hub import errors

    if isinstance(error, errors.HFValidationError):
        return UsageError(f"{name.text} does not name a model on the Hugging Face hub: {_summary(error)}. {_FORM}.")
    if isinstance(error, errors.GatedRepoError):
        return CheckpointError(f"{name.text} is gated. Ask for access on its page, and {_LOG_IN}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        return CheckpointNotFoundError(
            f"The Hugging Face hub shows no model {name.repo!r}, for {name.text}. Check the name. If it is private, "
            f"{_LOG_IN}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return CheckpointNotFoundError(f"The model of {name.text} has no revision {name.revision!r}. Check it.")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return CheckpointNotFoundError(
            f"{name.text} is not in the cache, and offline mode is on. Fetch it first with `hf download {name.repo}`."
        )
    return CheckpointError(
        f"Cannot download {name.text}: {_summary(error)}. Check the name, the connection and the cache's disk."
    )


def _summary(error: Exception) -> str:
    """One line, without the users, passwords and queries of URLs."""
    text = re.sub(r"(https?://)(?:[^/\s]*@)?([^?\s]*)(?:\?\S*)?", r"\1\2", " ".join(str(error).split()))
    return f"{type(error).__name__}: {text.rstrip('.'):.400}"
