"""`hardware=NAME[:COUNT]`: what a checkpoint will be served on."""

import re
from dataclasses import dataclass

from pydantic import ByteSize, TypeAdapter

from quantize.errors import brief, suggest

# By name: the family that decides its kernels, and its memory in MiB as its driver reports it.
DEVICES = {
    "a10": ("ampere", 23_028),
    "a100": ("ampere", 81_920),
    "a100_40gb": ("ampere", 40_960),
    "rtx3090": ("ampere", 24_576),
    "l4": ("ada", 23_034),
    "l40s": ("ada", 46_068),
    "rtx4090": ("ada", 24_564),
    "h20": ("hopper", 97_871),
    "h100": ("hopper", 81_559),
    "h200": ("hopper", 143_771),
    "gh200": ("hopper", 97_871),
    "b200": ("blackwell", 183_359),
    "gb200": ("blackwell", 189_471),
    "b300": ("blackwell", 275_040),
    "gb300": ("blackwell", 284_208),
    "rtx5090": ("blackwell_rtx", 32_607),
    "rtxpro6000": ("blackwell_rtx", 97_887),
    "spark": ("blackwell_rtx", 122_570),
    "mi300x": ("cdna3", 196_592),
    "mi355x": ("cdna4", 294_896),
    # These come in all sizes, so the figure is only a default.
    "cpu": ("cpu", 32_768),
    "mac": ("mac", 16_384),
}
MOST_DEVICES = 4096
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
    def has_deep_gemm(self) -> bool:
        """Say whether vLLM may multiply block FP8 with DeepGEMM, which needs scales that are powers of two."""
        return self.family in ("hopper", "blackwell", "blackwell_rtx")

    @property
    def is_personal(self) -> bool:
        """Say whether this is the kind of machine that llama.cpp is mostly run on."""
        return not self.is_gpu or self.name.startswith(("rtx", "spark"))

    @staticmethod
    def parse(text: str) -> "Hardware":
        """Parse `h100`, `h100:8` or `mac:64GB`. Anything else raises ValueError."""
        if not (match := _FORM.fullmatch(text.strip())):
            raise ValueError(
                f"{brief(text)!r} is not of the form NAME, NAME:COUNT or NAME:MEMORY, as in h100:2 or mac:64GB"
            )
        name, count = match[1].lower(), int(match[2] or 1)
        if name not in DEVICES:
            known = ", ".join(DEVICES)
            raise ValueError(f"unknown hardware {brief(name)!r}; choose from {known}.{suggest(name, DEVICES)}")
        memory = TypeAdapter(ByteSize).validate_python(match[3]) if match[3] else DEVICES[name][1] * 2**20
        hardware = Hardware(name, count, int(memory))
        if not 1 <= count <= MOST_DEVICES or not memory:
            raise ValueError(f"give a count from 1 to {MOST_DEVICES:,} and some memory; got {brief(text)!r}")
        if count > 1 and not hardware.is_gpu:
            raise ValueError(f"{name} takes no count; give its memory, as in {name}:{count}GB")
        return hardware
