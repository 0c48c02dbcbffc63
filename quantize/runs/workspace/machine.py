"""The machine: its device, memory and disk."""

import gc
import math
import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from quantize import heap
from quantize.config.settings import ScoringSettings
from quantize.engine.cost.footprint import Footprint
from quantize.errors import QuantizeError
from quantize.progress import log
from quantize.source.weights import Weights

_STATUS = Path("/proc/self/status")
_OWN_GROUP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: a process's line in `_OWN_GROUP`, the groups' folder, the limit's file, and what is held.
_CGROUPS = (
    (r"^0::/(.*)", "", "memory.max", "anon"),
    (r"^\d+:(?:[^:]*,)?memory(?:,[^:]*)?:/(.*)", "memory", "memory.limit_in_bytes", "total_rss"),
)


def pick_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise QuantizeError(f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices. Use device=cpu.")
    return device


def free_memory(device: torch.device) -> int:
    return min(_free_on_host(), _free_on_gpu(device)) if device.type == "cuda" else _free_on_host()


def bytes_to_hold(model: Weights) -> float:
    """Estimate the memory that generating with the model takes."""
    return 1.5 * model.loaded_bytes


def has_room_to_decode(model: Weights, device: torch.device) -> bool:
    """Tell whether the model in float32 takes at most half of the free memory, and log it if not."""
    needed, free = 4 * sum(math.prod(tensor.shape) for tensor in model.tensors.values()), free_memory(device)
    if 2 * needed > free:
        log.info("Each matrix is decoded at each use, which is slow: all together would take %.1f GB.", needed / 1e9)
    return 2 * needed <= free


def require_memory_for(model: Weights, device: torch.device, purpose: str) -> None:
    if (needed := bytes_to_hold(model)) > (free := free_memory(device)):
        raise QuantizeError(
            f"{purpose} holds the whole of {model.files.name} in memory: {needed / 1e9:,.1f} GB, and "
            f"{free / 1e9:,.1f} GB are free. Use a larger machine, or serve the checkpoint and ask it there."
        )


def free_for_rank(device: torch.device) -> int:
    """Return the free memory that one rank may use. It has its GPU to itself, and shares the host."""
    if device.type == "cuda":
        return _free_on_gpu(device)
    return _free_on_host() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _free_on_gpu(device: torch.device) -> int:
    """Return the GPU's free memory. The driver takes for used what torch has freed, and keeps for its next tensors."""
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def _free_on_host() -> int:
    """Return the host's free memory, within the limits of a container's or a scheduler's control groups."""
    free = psutil.virtual_memory().available
    memberships = _OWN_GROUP.read_text() if _OWN_GROUP.exists() else ""
    for line, folder, limit_file, held in _CGROUPS:
        own = re.search(line, memberships, re.MULTILINE)
        for group in (Path(own[1]), *Path(own[1]).parents) if own else ():
            with suppress(OSError, ValueError, KeyError):  # no limit, or "max"
                limit = int((_GROUPS / folder / group / limit_file).read_text())
                stats = dict(map(str.split, (_GROUPS / folder / group / "memory.stat").read_text().splitlines()))
                free = min(free, max(limit - int(stats[held]), 0))
    return free


def activation_limit(settings: ScoringSettings, device: torch.device) -> int:
    """Return `memory_limit`, which by default is a rank's share of half of what is free."""
    if settings.memory_limit is not None:
        return int(settings.memory_limit)
    return free_for_rank(device) // 2


def host_limit() -> int:
    """Return the host memory that a rank's activations may take beside a GPU's: half of its share of what is free."""
    return free_for_rank(torch.device("cpu")) // 2


def peak_memory() -> int:
    """Return the most that this process has held, in bytes."""
    if _STATUS.exists() and (match := re.search(r"VmHWM:\s*(\d+)", _STATUS.read_text())):
        return 1024 * int(match[1])
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_gpu_memory(device: str) -> int:
    """Return the most that torch has held on the device in this process, in bytes, or 0 if it is no GPU."""
    return torch.cuda.max_memory_reserved(device) if torch.device(device).type == "cuda" else 0


def release_memory() -> None:
    gc.collect()  # hooks tie the last run's model in cycles
    heap.trim()


def reset_peak_memory() -> None:
    """Reset the peaks, so that a sweep's runs are not charged with earlier ones. Only Linux can reset the host's."""
    release_memory()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        for index in range(torch.cuda.device_count()):
            torch.cuda.reset_peak_memory_stats(index)
    with suppress(OSError):
        _STATUS.with_name("clear_refs").write_text("5")


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def check_disk(footprint: Footprint, folder: Path, work: Path) -> None:
    """Raise if the run or its download will not fit. What `work` holds of an earlier attempt counts as done."""
    from huggingface_hub.constants import HF_HUB_CACHE

    cache = next(path for path in (Path(HF_HUB_CACHE), *Path(HF_HUB_CACHE).parents) if path.exists())
    is_one_disk = cache.stat().st_dev == folder.stat().st_dev
    advice = " keep_source=false fetches the source shard by shard." if footprint.download else ""
    for place, needed in (
        (cache, footprint.download),
        (folder, footprint.disk - bytes_in(work) + is_one_disk * footprint.download),
    ):
        if needed > (free := shutil.disk_usage(place).free):
            raise QuantizeError(
                f"The run needs {needed / 1e9:,.2f} GB in {place}, and {free / 1e9:,.2f} GB are free. "
                f"Make room, or choose another out.{advice}"
            )
