"""The Triton kernels on a GPU: the NVFP4 scale search beside ModelOpt's Triton sweep, and each beside its torch path.

    python -m benchmarks.gpu_encode [--shape OUT IN] [--repeats N]

The weight is random bfloat16, by default in the shape of an expert of the largest published model. The best pass
counts, after one to warm up. Exits 1 if a kernel fell back to torch, or if our scales leave more error than ModelOpt's.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import calibrators
from benchmarks.common import parser, print_table, timed
from calibrators.formats import get_scheme
from calibrators.formats.elements import E2M1_MAX
from calibrators.kernels import gpu
from calibrators.kernels.magnitude import largest_magnitude
from calibrators.numerics import references_only
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.moments import Moments

NVFP4 = get_scheme("nvfp4")
ROUNDING_SLACK = 1.0001  # both searches are exact, in different float32 arithmetic


def milliseconds(work: Callable[[], object], repeats: int) -> float:
    def finished() -> None:
        work()
        torch.cuda.synchronize()

    finished()
    return 1e3 * min(timed(finished)[0] for _ in range(repeats))


def squared_error(weight: Tensor, steps: Tensor) -> float:
    return NVFP4.weights.errors(weight, steps.view(len(weight), -1)).sum().item()


def beside_modelopt(weight: Tensor, amax: float, repeats: int) -> bool:
    """Time the search for scales, which is all that ModelOpt's sweep does. Return whether ours are as good."""
    from modelopt.torch.kernels.quantization.gemm.nvfp4_fp8_sweep import nvfp4_fp8_scale_sweep

    ours = partial(NVFP4.weights.exact_scales, weight, amax)
    theirs = partial(nvfp4_fp8_scale_sweep, weight, torch.tensor(amax, device=weight.device))
    our_time, their_time = (milliseconds(work, repeats) for work in (ours, theirs))
    our_error = squared_error(weight, NVFP4.weights.steps(ours(), NVFP4.weights.tensor_scale(amax, weight.device)))
    ratio = our_error / squared_error(weight, theirs() / E2M1_MAX)
    print_table(
        ["Our search, ms", "ModelOpt's sweep, ms", "Speed-up", "Squared error against ModelOpt's"],
        [[f"{our_time:.3f}", f"{their_time:.3f}", f"{their_time / our_time:.1f}x", f"{ratio:.5f}"]],
    )
    return ratio <= ROUNDING_SLACK


def beside_torch(weight: Tensor, amax: float, repeats: int) -> None:
    inputs = torch.randn(len(weight), weight.shape[1], device=weight.device)
    scale = NVFP4.input_scale(largest_magnitude(inputs)).item()
    jobs = {
        "`mse`, packing included": partial(calibrators.encode, weight, scheme=NVFP4, calibrator="mse"),
        "Activations of the same shape": partial(NVFP4.simulate_input, inputs, scale),
        "`gptq`, given the factored Hessian": partial(Gptq().encode, weight, NVFP4, amax, Moments.of(inputs)),
    }
    rows = []
    for title, work in jobs.items():
        by_kernel = milliseconds(work, repeats)
        with references_only():
            by_torch = milliseconds(work, repeats)
        rows.append([title, f"{by_kernel:.3f}", f"{by_torch:.3f}", f"{by_torch / by_kernel:.1f}x"])
    print_table(["NVFP4", "With the kernel, ms", "torch alone, ms", "Speed-up"], rows)


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--shape", type=int, nargs=2, default=(2048, 8192), metavar=("OUT", "IN"))
    arguments.add_argument("--repeats", type=int, default=5)
    options = arguments.parse_args()
    if min(*options.shape, options.repeats) < 1 or options.shape[1] % NVFP4.block:
        arguments.error(f"--shape and --repeats must be positive, and IN a multiple of {NVFP4.block}")
    if not torch.cuda.device_count():
        arguments.error(f"this needs a CUDA GPU, and torch {torch.__version__} sees none")

    torch.manual_seed(0)
    weight = (torch.randn(options.shape) * 0.02).bfloat16().cuda()
    amax = largest_magnitude(weight)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, a weight of {list(weight.shape)}.\n")
    as_good = beside_modelopt(weight, amax, options.repeats)
    print()
    beside_torch(weight, amax, options.repeats)
    for fallback in gpu.fallbacks():
        print(f"\n{fallback}")
    return 0 if as_good and not gpu.fallbacks() else 1


if __name__ == "__main__":
    sys.exit(main())
