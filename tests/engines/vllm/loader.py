"""vLLM's own config parser, model constructor and weight loader, on a CPU. Only the kernels are stand-ins."""

import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tests.engines.vllm.environment import importable

KERNEL_CHOOSER = re.compile(r"(select|init|choose)_\w+_(linear_kernel|moe_backend)|select_linear_kernel")
POISON = 0xFF  # NaN in every float format that a checkpoint uses


@contextmanager
def engine(folder):
    """Set up vLLM as a single rank, with a rendezvous file in `folder`."""
    with ExitStack() as stack:
        stack.enter_context(importable(folder))
        from vllm import distributed
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.platforms import current_platform
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        stack.enter_context(mock.patch.object(type(current_platform), "check_and_update_config"))
        _replace_kernel_choosers(stack)
        # Its attention kernels take an FP8 cache only on some CPUs, and loading runs none of them.
        attention = AttentionBackendEnum.CPU_ATTN.get_class()
        stack.enter_context(mock.patch.object(attention, "supports_kv_cache_dtype", return_value=True))
        stack.enter_context(mock.patch.object(torch.cuda, "Event"))
        for activation in ("gelu_new", "gelu_quick"):
            stack.enter_context(mock.patch.object(torch.ops._C, activation, create=True))
        with set_current_vllm_config(VllmConfig()):
            distributed.init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


def _replace_kernel_choosers(stack):
    import pkgutil
    from importlib import import_module

    root = "vllm.model_executor.layers.quantization"
    package = import_module(f"{root}.compressed_tensors")
    names = [module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    for name in (f"{root}.modelopt", f"{root}.fp8", *(n for n in names if "flydsl" not in n)):
        module = import_module(name)
        for chooser in filter(KERNEL_CHOOSER.fullmatch, dir(module)):
            kernel = mock.MagicMock(__name__="StandIn")
            chosen = (mock.MagicMock(), kernel) if chooser.endswith("backend") else kernel
            stack.enter_context(mock.patch.object(module, chooser, return_value=chosen))


def load(checkpoint, rank=0, ranks=1, **options):
    """Return the loaded model, before any kernel repacks its weights, and vLLM's config.

    Parameters are first filled with POISON, so that one which is never loaded shows.
    With `ranks`, this process pretends to be one of them. Loading sends nothing to the others.
    """
    from vllm.config import set_current_vllm_config
    from vllm.distributed import get_tp_group
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    arguments = EngineArgs(
        str(checkpoint),
        max_model_len=64,
        enforce_eager=True,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
        tensor_parallel_size=ranks,
        distributed_executor_backend="mp",
        **options,
    )
    config = arguments.create_engine_config()
    pretence = mock.patch.multiple(get_tp_group(), rank_in_group=rank, world_size=ranks)
    with pretence, set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.view(-1).view(torch.uint8).fill_(POISON)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return model, config
