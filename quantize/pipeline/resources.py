"""The machine: its device, memory and disk."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from quantize.errors import QuantizeError
from quantize.planning.plan import Plan


def pick_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise QuantizeError(f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices. Use device=cpu.")
    return device


def free_memory(device: torch.device) -> int:
    host = psutil.virtual_memory().available
    return min(host, torch.cuda.mem_get_info(device)[0]) if device.type == "cuda" else host


def peak_memory() -> int:
    """The most that this process has held, in bytes."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory() -> None:
    """So that a run of a sweep is not charged with an earlier one's peak. Only Linux can do it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def disk_needed(plan: Plan) -> int:
    """Quantized tensors lie on disk twice while the shards are written."""
    return plan.output_bytes + sum(rule.nbytes for rule in plan.rules if rule.scheme != "none")


def check_disk(plan: Plan, folder: Path) -> None:
    needed, free = disk_needed(plan), shutil.disk_usage(folder).free
    if needed > free:
        raise QuantizeError(
            f"The run needs {needed / 1e9:,.2f} GB in {folder}, and {free / 1e9:,.2f} GB are free. "
            "Make room, or choose another out."
        )
