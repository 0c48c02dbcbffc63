"""The machine: its device, memory and disk."""

import gc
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
from quantize.source.weights import Weights

_STATUS = Path("/proc/self/status")
_OWN_GROUP, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def pick_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise QuantizeError(f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices. Use device=cpu.")
    return device


def free_memory(device: torch.device) -> int:
    return min(_free_on_host(), torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else _free_on_host()


def bytes_to_hold(model: Weights) -> float:
    """Estimate the memory that generating with the model takes."""
    return 1.5 * model.loaded_bytes


def require_memory_for(model: Weights, device: torch.device, purpose: str) -> None:
    if (needed := bytes_to_hold(model)) > (free := free_memory(device)):
        raise QuantizeError(
            f"{purpose} holds the whole of {model.files.name} in memory: {needed / 1e9:,.1f} GB, and "
            f"{free / 1e9:,.1f} GB are free. Use a larger machine, or serve the checkpoint and ask it there."
        )


def free_for_rank(device: torch.device) -> int:
    """Return the free memory that one rank may use. It has its GPU to itself, and shares the host."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    return _free_on_host() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _free_on_host() -> int:
    """Return the host's free memory, within the limits of a container's or a scheduler's control groups."""
    free = psutil.virtual_memory().available
    membership = re.search(r"^0::/(.*)", _OWN_GROUP.read_text(), re.MULTILINE) if _OWN_GROUP.exists() else None
    for group in (Path(membership[1]), *Path(membership[1]).parents) if membership else ():
        with suppress(OSError, ValueError):  # no limit, or "max"
            limit = int((_GROUPS / group / "memory.max").read_text())
            held = dict(map(str.split, (_GROUPS / group / "memory.stat").read_text().splitlines()))
            free = min(free, max(limit - int(held["anon"]), 0))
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


def reset_peak_memory() -> None:
    """Reset the peak, so that each run of a sweep reports its own. Only Linux can."""
    gc.collect()  # hooks tie the last run's model in cycles
    heap.trim()
    with suppress(OSError):
        _STATUS.with_name("clear_refs").write_text("5")


def check_disk(footprint: Footprint, folder: Path, work: Path) -> None:
    """Raise if the run or its download will not fit. What `work` holds of an earlier attempt counts as done."""
    from huggingface_hub.constants import HF_HUB_CACHE

    held = sum(path.stat().st_size for path in work.rglob("*") if path.is_file())
    cache = next(path for path in (Path(HF_HUB_CACHE), *Path(HF_HUB_CACHE).parents) if path.exists())
    is_one_disk = cache.stat().st_dev == folder.stat().st_dev
    advice = " keep_source=false fetches the source shard by shard." if footprint.download else ""
    for place, needed in (
        (cache, footprint.download),
        (folder, footprint.disk - held + is_one_disk * footprint.download),
    ):
        if needed > (free := shutil.disk_usage(place).free):
            raise QuantizeError(
                f"The run needs {needed / 1e9:,.2f} GB in {place}, and {free / 1e9:,.2f} GB are free. "
                f"Make room, or choose another out.{advice}"
            )
