"""Requests to the Hugging Face Hub. Each has a time-out, and is repeated while the hub is busy."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from quantize.errors import QuantizeError, brief, is_full_disk

_SECONDS_TO_LIST = 30
_LONGEST_EXPLANATION = 1_000
_WAITS = (1, 2, 4, 8, 8)  # seconds, as in the hub's client


def listing(model: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The revision's commit, and each file's size. A mirror may give no sizes, which are then 0."""
    from huggingface_hub import ModelInfo, constants
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    # HfApi.model_info never tries again. With no connection nor does this, so that the cache is used at once.
    url = f"{constants.ENDPOINT}/api/models/{model}" + (f"/revision/{quote(revision, safe='')}" if revision else "")
    with _explained(model):
        reply = http_backoff(
            "GET",
            url,
            params={"blobs": True},
            headers=build_hf_headers(),
            timeout=_SECONDS_TO_LIST,
            retry_on_exceptions=(),
        )
        hf_raise_for_status(reply)
        info = ModelInfo(**reply.json())
        if not info.sha:
            raise ValueError("its answer names no commit")
    return info.sha, dict(sorted((file.rfilename, file.size or 0) for file in info.siblings or ()))


def size(model: str, file: str, revision: str | None) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    with _explained(f"{file} of {model}"):
        return get_hf_file_metadata(hf_hub_url(model, file, revision=revision), retry_on_errors=True).size or 0


def head(model: str, file: str, revision: str | None, count: int) -> bytes:
    """Streamed, because a mirror may ignore the range and send the whole shard."""
    from huggingface_hub import constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff

    with _explained(f"{file} of {model}"):
        url, headers = (
            hf_hub_url(model, file, revision=revision),
            build_hf_headers() | {"Range": f"bytes=0-{count - 1}"},
        )
        with http_stream_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as reply:
            hf_raise_for_status(reply)
            return next(reply.iter_bytes(count), b"")


def download(model: str, file: str, revision: str | None, folder: Path | None = None) -> Path:
    """Into `folder`, or into the hub's cache."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    waits = list(_WAITS)
    with _explained(f"{file} of {model}"):
        while True:
            try:
                return Path(hf_hub_download(model, file, revision=revision, local_dir=folder))
            except HfHubHTTPError as error:  # after a server error, the client asks again for metadata but not content
                if (_status(error) or 0) < 500 or not waits:
                    raise
                time.sleep(waits.pop(0))


def cached(model: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with _explained(model):
        found = try_to_load_from_cache(model, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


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
