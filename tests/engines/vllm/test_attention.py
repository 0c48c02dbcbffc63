"""The size of the cache against the layers of vLLM's models, and where it is served against its CUDA backends."""

import sys
from contextlib import ExitStack
from unittest import mock

import pytest

from quantize.config.hardware import Hardware
from quantize.formats.sources import open_source
from quantize.serving.backends import cache_gaps, model_gaps
from quantize.serving.kv_cache import Cache
from tests.engines.vllm import environment
from tests.families import deepseek, sweep
from tests.serving.test_cache import source_of

TOKENS = 4096
CHANGES = {
    "gpt_bigcode": {"num_key_value_heads": 1},  # as its multi-query weights have it
    "llama4_text": {"attention_chunk_size": 16},
    "mistral": {"sliding_window": 8},
    "qwen3_5_text": {"mamba_ssm_dtype": "float32"},
}


def cached_by_vllm(config):
    """Return the bytes of cache that vLLM's layers ask for, before they are rounded to pages."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.kv_cache_interface import MambaSpec

    total = 0
    for layer in config.compilation_config.static_forward_context.values():
        if not hasattr(layer, "get_kv_cache_config") or getattr(layer, "kv_sharing_target_layer_name", None):
            continue
        with set_current_vllm_config(config):
            if (cache := layer.get_kv_cache_config(config)) is None:
                continue
        spec, rules = cache.spec, cache.manager_config.params
        if isinstance(spec, MambaSpec):
            total += spec.state_content_size_bytes
        else:
            window = getattr(rules, "sliding_window", None) or getattr(rules, "attention_chunk_size", TOKENS)
            total += spec.num_heads * spec.state_content_size_bytes * min(window, TOKENS) / spec.tokens_per_state
    return total


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "falcon", "gpt_bigcode", "phi3", "deepseek_v3", "minicpm3", "deepseek_v4"),
        *("mistral", "gemma3_text", "gemma4_text", "gpt_oss", "llama4_text"),
        *("qwen3_next", "qwen3_5_text", "falcon_h1", "granitemoehybrid", "mamba2", "lfm2"),
    ],
)
def test_a_sequence_takes_the_bytes_that_vllms_layers_ask_for(load, family, tmp_path):
    source = sweep.save(tmp_path, family, **CHANGES.get(family, {}))
    if family == "deepseek_v4":
        deepseek.rename(source)
    with environment.stock_configs():
        _, config = load(source)
    config.cache_config.block_size = config.cache_config.mamba_block_size = 256
    assert Cache(open_source(str(source))).sequence_bytes(TOKENS) == cached_by_vllm(config)


CAPABILITIES = {"a100": (8, 0), "a10": (8, 6), "l40s": (8, 9), "h100": (9, 0), "b200": (10, 0), "b300": (10, 3)}
CAPABILITIES |= {"rtx5090": (12, 0)}


@pytest.fixture(scope="module")
def cuda(load):
    """Yield vLLM's CUDA platform, with mocks for the packages of its kernels."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(environment, "ABSENT", (*environment.ABSENT, "flashinfer", "cutlass")))
        stack.enter_context(mock.patch.dict(sys.modules, {"vllm._C_stable_libtorch": mock.MagicMock()}))
        for name in ("vllm.vllm_flash_attn", "vllm.vllm_flash_attn.flash_attn_interface"):
            sys.modules[name] = mock.MagicMock()
        from vllm.platforms import cuda
        from vllm.v1.attention.backends import fa_utils

        for name in ("flash_attn_varlen_func", "get_scheduler_metadata"):  # which it imports only on a GPU
            stack.enter_context(mock.patch.object(fa_utils, name, create=True))
        yield cuda


def has_backend(cuda, capability, kv_format, head_size, is_latent, is_sparse):
    """Return whether a backend declares support, and if it is a Triton one, also passes its constructor's check."""
    from vllm.platforms.interface import DeviceCapability

    capability, dtype = DeviceCapability(*capability), {"none": "auto"}.get(kv_format, kv_format)
    for choice in cuda._get_backend_priorities(is_latent, capability, 16, dtype, head_size=head_size):
        if is_sparse and choice.name == "CUTLASS_MLA":
            continue  # it is dense, and its module takes GPU memory as it is imported
        backend = choice.get_class()
        if dtype not in backend.supported_kv_cache_dtypes or backend.is_sparse() != is_sparse:
            continue
        if not backend.supports_compute_capability(capability) or not backend.supports_head_size(head_size):
            continue
        if dtype == "fp8" and choice.name == "FLASH_ATTN" and capability.major < 9:
            continue  # FlashAttention 2, which it says only when its compiled package is there
        if not choice.name.startswith("TRITON") or triton_takes(backend, capability, dtype):
            return True
    return False


def triton_takes(backend, capability, dtype):
    implementation = backend.get_impl_cls()
    platform = mock.MagicMock(get_device_capability=lambda: capability)
    platform.has_device_capability = lambda least: capability.to_int() >= least
    platform.is_cuda.return_value, platform.is_rocm.return_value = True, False

    def remember_dtype(self, *arguments, **options):
        self.kv_cache_dtype = dtype

    with (
        mock.patch.object(sys.modules[implementation.__module__], "current_platform", platform),
        mock.patch.object(sys.modules[implementation.__module__], "get_current_vllm_config", create=True),
        mock.patch.object(implementation.__mro__[1], "__init__", remember_dtype),
    ):
        try:
            implementation(4, 64, 1.0, 1, None, None, dtype, None, "decoder", None)
        except ValueError as error:
            assert "FP8 KV cache is not supported" in str(error)
            return False
    return True


@pytest.mark.parametrize(
    ("family", "head_size", "formats"),
    [
        ("llama", 128, ("none", "fp8", "nvfp4")),
        ("llama", 96, ("none", "fp8", "nvfp4")),
        ("deepseek_v3", 576, ("none", "fp8")),
        ("deepseek_v32", 576, ("none", "fp8")),
    ],
)
def test_a_gpu_is_refused_where_vllm_has_no_backend(cuda, tmp_path, family, head_size, formats):
    source = source_of(tmp_path, family, **({"head_dim": head_size} if family == "llama" else {}))
    ours, theirs = {}, {}
    for name, capability in CAPABILITIES.items():
        for kv_format in formats:
            gaps = (*model_gaps(source), *cache_gaps(source, kv_format))
            ours[name, kv_format] = not any(Hardware.parse(name).family in gap.families for gap in gaps)
            theirs[name, kv_format] = has_backend(
                cuda, capability, kv_format, head_size, family != "llama", family == "deepseek_v32"
            )
    assert ours == theirs
