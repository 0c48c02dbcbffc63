"""The same path through vLLM on every CPU: float32, its runner that needs no Triton, and no packed matrices."""

from unittest import mock

import torch
from vllm import triton_utils
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.quantization import fp8, modelopt
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn


def patches():
    yield mock.patch.object(CpuPlatform, "uses_standalone_cpu_model_runner", lambda *_: True)
    # On x86 this check asks for Triton, which that runner never uses.
    check = mock.patch.object(triton_utils, "HAS_TRITON", True)(CpuPlatform.check_and_update_config)
    yield mock.patch.object(CpuPlatform, "check_and_update_config", staticmethod(check))
    yield mock.patch.object(torch.ops._C, "init_cpu_memory_env", lambda nodes: None, create=True)
    yield mock.patch.object(torch.cpu, "_is_amx_tile_supported", lambda: False)
    yield mock.patch.object(utils, "check_cpu_sgl_kernel", lambda *_: False)
    yield mock.patch.object(cpu_attn, "_get_attn_isa", lambda *_: "vec")
    yield mock.patch.object(cpu_attn.CPUAttentionBackend, "supports_kv_cache_dtype", lambda *_: True)
    for config in (*modelopt.ModelOptQuantConfigBase.__subclasses__(), fp8.Fp8Config):
        yield mock.patch.object(config, "get_supported_act_dtypes", lambda *_: [torch.float32])
