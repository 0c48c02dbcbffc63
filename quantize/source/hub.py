"""Requests to the Hugging Face Hub. Each has a time-out, and is repeated while the hub is busy."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff, http_stream_backoff

from quantize.errors import QuantizeError, brief, is_full_disk

_SECONDS_TO_LIST = 30
_LONGEST_EXPLANATION = 1_000
_WAITS = (1, 2, 4, 8, 8)  # seconds, as in the hub's client


def listing(model: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return the revision's commit, and each file's size. A mirror may give no sizes, which are then 0."""
    # HfApi.model_info never tries again. With no connection nor does this, so that the cache is used at once.
    url = f"{constants.ENDPOINT}/api/models/{model}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    with _explained(model):
        request: dict[str, Any] = {"params": {"blobs": True}, "headers": build_hf_headers()}
        reply = http_backoff("GET", url, timeout=_SECONDS_TO_LIST, retry_on_exceptions=(), **request)
        hf_raise_for_status(reply)
        info = hf.ModelInfo(**reply.json())
        if not info.sha:
            raise ValueError("its answer names no commit")
    return info.sha, dict(sorted((file.rfilename, file.size or 0) for file in info.siblings or ()))


def size(model: str, file: str, revision: str | None) -> int:
    with _explained(f"{file} of {model}"):
        return hf.get_hf_file_metadata(hf.hf_hub_url(model, file, revision=revision), retry_on_errors=True).size or 0


def head(model: str, file: str, revision: str | None, count: int, start: int = 0) -> bytes:
    """Return `count` bytes from `start`, or none if `start` is not 0 and a mirror ignores the range."""
    with _explained(f"{file} of {model}"):
        url = hf.hf_hub_url(model, file, revision=revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            if start and reply.status_code != 206:
                return b""
            return next(reply.iter_bytes(count), b"")


def download(model: str, file: str, revision: str | None, folder: Path | None = None) -> Path:
    """Download a file into `folder`, or else into the hub's cache."""
    waits = list(_WAITS)
    with _explained(f"{file} of {model}"):
        while True:
            try:
                return Path(hf.hf_hub_download(model, file, revision=revision, local_dir=folder))
            except HfHubHTTPError as error:  # after a server error, the client asks again for metadata but not content
                if (_status(error) or 0) < 500 or not waits:
                    raise
                time.sleep(waits.pop(0))


def cached(model: str, file: str, revision: str | None) -> Path | None:
    with _explained(model):
        path = hf.try_to_load_from_cache(model, file, revision=revision)
    return Path(path) if isinstance(path, str) else None


def published_hash(cached: Path) -> str | None:
    """Return the hub's hash of a cached file, a SHA-256 or Git's SHA-1. The cache links it to a blob of that name."""
    blob = cached.readlink() if cached.is_symlink() else Path()
    return blob.name if blob.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", blob.name) else None


def require_as_published(cached: Path, sha256: str) -> None:
    """Refuse a cached file that has changed, which the hub's client would never notice."""
    published = published_hash(cached)
    if published and published != sha256 and not (len(published) == 40 and published in _sha1s(cached)):
        raise QuantizeError(
            f"{cached} is damaged or was edited: it is not what the hub gave. Delete {cached.resolve()} to fetch it "
            "again, or give its folder as a local one to use it as it is."
        )


def _sha1s(path: Path) -> Iterator[str]:
    """Yield the file's SHA-1 as Git takes it, and then plainly, as some mirrors do."""
    for start in (b"blob %d\0" % path.stat().st_size, b""):
        with path.open("rb") as file:
            yield hashlib.file_digest(file, partial(hashlib.sha1, start, usedforsecurity=False)).hexdigest()


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        if is_full_disk(error):
            raise
        # A download that fails is reported as a miss in the cache, with the hub's answer as its cause.
        answer = error.__cause__ if _status(error) is None and _status(error.__cause__) else error
        explanation = brief(" ".join(str(answer).split()), _LONGEST_EXPLANATION)
        raise QuantizeError(
            f"The hub did not give {what} ({type(answer).__name__}: {explanation}). {_advice(_status(answer))}"
        ) from error


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _advice(status: int | None) -> str:
    if status in (401, 403):
        return "Check the name. A private or gated model needs access to it, and `hf auth login`."
    if status == 404:
        return "Check the name and the revision."
    if status is None:
        return "Check the name, the network and HF_HUB_OFFLINE, or give a local folder."
    return "Try again later."
