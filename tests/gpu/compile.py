"""Builds each kernel for an H100 with no GPU, from the arguments of a real launch. Prints what it got, as JSON."""

import json
import re
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from calibrators.formats import get_scheme
from calibrators.formats.elements import E2M1, Integer, Unsigned
from calibrators.kernels.cuda import gptq, nvfp4, search


def main():
    built = []

    def build(kernel, grid):
        return lambda *args, **kwargs: built.append(kernel.warmup(*args, grid=grid, **kwargs))

    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    with mock.patch.object(JITFunction, "__getitem__", build):
        nvfp4.search(torch.ones(4, 32, dtype=torch.bfloat16), torch.tensor(1.0), lowest_code=8)
        weighted = torch.ones(4, 32, dtype=torch.bfloat16), torch.ones(32), torch.tensor(1.0)
        nvfp4.weighted_search(*weighted, lowest_code=8, moves=range(-3, 8))
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            nvfp4.simulate(torch.ones(4, 32, dtype=dtype), 1.0)
        for element, size, choices in ((E2M1(), 16, 14), (Integer(4), 128, 21), (Unsigned(4), 64, 10)):
            tensors = torch.ones(size, 4), torch.ones(size, size), torch.ones(choices, 4), torch.ones(choices, 4)
            gptq.round_block(*tensors, grid=element.grid, size=size, choices=choices)
        for name, again in (("nvfp4", False), ("q4_k", True), ("iq4_xs", False)):
            found = get_scheme(name).weights.search(torch.ones(4, 256), 1.0)
            rule, panel = {"rule": found.rule, "codes": found.element.grid}, torch.ones(2 * found.size, 4)
            tensors = panel, torch.eye(len(panel)), torch.ones(3, 2, 4), panel if again else None
            gptq.round_panel(*tensors, **rule, size=found.size, again=again)
        found = get_scheme("int", symmetric=False).weights.search(torch.ones(4, 32, dtype=torch.bfloat16), 1.0)
        search.stored_steps(torch.ones(4), torch.ones(4), torch.ones(3, 4), rule=found.rule, codes=found.element.grid)
        for offsets, refits, stress in ((None, 0, 0.0), (torch.ones(9, 4, 1), 2, 0.05)):
            tensors = torch.ones(4, 32, dtype=torch.bfloat16), torch.ones(32), torch.ones(9, 4, 1), offsets
            search.nearest(torch.ones(4, 32), torch.ones(4), offsets, grid=E2M1().grid)
            search.best(*tensors, grid=Unsigned(4).grid, size=32, choices=9, refits=refits, stress=stress)
    summaries = [
        {
            "name": kernel.name,
            "bytes": len(kernel.asm["cubin"]),
            "instructions": sorted(set(re.findall(r"\b[a-z][\w.]*\.f32(?:x2)?\b", kernel.asm["ptx"]))),
        }
        for kernel in built
    ]
    print(json.dumps(summaries))


if __name__ == "__main__":
    main()
