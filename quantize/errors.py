"""The two ways in which a command fails without a traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# As torch's allocator, the driver (also through NCCL), cuBLAS, cuSOLVER and cuDNN say it.
_FULL_GPU = re.compile(r"(?i:cuda).{0,24}out of memory|CU\w+_STATUS_ALLOC_FAILED")

WITHOUT_RUNNING = (
    "A model that cannot be run can still be quantized: set recipe.calibrator=mse and eval=none, in a recipe "
    "without calibrated input scales, such as int4, nvfp4_w4a16 or fp8_dynamic."
)


class QuantizeError(Exception):
    """A mistake in the user's input. The message names the cause and the way out. Exit status 2."""


class CheckError(Exception):
    """Written files failed a check. Exit status 1."""


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def is_full_gpu(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and bool(_FULL_GPU.search(str(error)))


@contextmanager
def full_gpu_explained() -> Iterator[None]:
    """Turn running out of GPU memory into a message with the ways out."""
    try:
        yield
    except RuntimeError as error:
        if not is_full_gpu(error):
            raise
        cause = ". ".join(str(error).strip().partition("\n")[0].split(". ")[:3])
        raise QuantizeError(
            f"The GPU ran out of memory ({brief(cause)}). Stop other programs on it, or lower memory_limit or "
            "eval.seq_len: a run then goes on from its latest save. A lower calib.batch_size or "
            "calib.seq_len, or device=cpu, needs a new run."
        ) from error


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the known words nearest to `word`, or "" if none is."""
    near = difflib.get_close_matches(word, list(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """List the first few names, and say how many more there are."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def matrix_count(count: int) -> str:
    return "1 matrix" if count == 1 else f"{count:,} matrices"


def brief(text: str, limit: int = 200) -> str:
    """Return as much of a user's text as a message can quote."""
    return text if len(text) <= limit else f"{text[:limit]}..."
