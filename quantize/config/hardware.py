"""`hardware=NAME[:COUNT]`: what a checkpoint will be served on."""

import re
from dataclasses import dataclass

from pydantic import ByteSize, TypeAdapter

from quantize.errors import brief, suggest

# By name: the family that decides its kernels, and its memory in GB as its maker gives it.
DEVICES = {
    "a100": ("ampere", 80),
    "a100_40gb": ("ampere", 40),
    "rtx3090": ("ampere", 24),
    "l4": ("ada", 24),
    "l40s": ("ada", 48),
    "rtx4090": ("ada", 24),
    "h100": ("hopper", 80),
    "h200": ("hopper", 141),
    "b200": ("blackwell", 180),
    "gb200": ("blackwell", 192),
    "rtx5090": ("blackwell_rtx", 32),
    "rtxpro6000": ("blackwell_rtx", 96),
    "spark": ("blackwell_rtx", 128),
    "mi300x": ("cdna3", 192),
    "mi355x": ("cdna4", 288),
    # These come in all sizes, so the figure is only a default.
    "cpu": ("cpu", 32),
    "mac": ("mac", 16),
}
_MOST = 4096
_FORM = re.compile(r"(\w+)(?::(\d{1,9}))?(?::(\d[\d.]{0,9} ?[GT]i?B))?", re.IGNORECASE)


@dataclass(frozen=True)
class Hardware:
    name: str
    count: int
    memory: int  # bytes, of each

    @property
    def family(self) -> str:
        return DEVICES[self.name][0]

    @property
    def is_gpu(self) -> bool:
        return self.family not in ("cpu", "mac")

    @property
    def is_personal(self) -> bool:
        """The kind of machine that llama.cpp is mostly run on."""
        return not self.is_gpu or self.name.startswith(("rtx", "spark"))

    @staticmethod
    def parse(text: str) -> "Hardware":
        """`h100`, `h100:8` or `mac:64GB`. Anything else raises ValueError."""
        if not (match := _FORM.fullmatch(text.strip())):
            raise ValueError(
                f"{brief(text)!r} is not of the form NAME, NAME:COUNT or NAME:MEMORY, as in h100:2 or mac:64GB"
            )
        name, count = match[1].lower(), int(match[2] or 1)
        if name not in DEVICES:
            raise ValueError(
                f"unknown hardware {brief(name)!r}; choose from {', '.join(DEVICES)}.{suggest(name, DEVICES)}"
            )
        memory = TypeAdapter(ByteSize).validate_python(match[3]) if match[3] else DEVICES[name][1] * 10**9
        hardware = Hardware(name, count, int(memory))
        if not 1 <= count <= _MOST or not memory:
            raise ValueError(f"give a count from 1 to {_MOST:,} and some memory; got {brief(text)!r}")
        if count > 1 and not hardware.is_gpu:
            raise ValueError(f"{name} takes no count; give its memory, as in {name}:{count}GB")
        return hardware
