"""Makes vLLM's official wheel importable with no GPU, and without the packages that these tests never call."""

import os
import sys
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from unittest import mock

import transformers

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
}
ABSENT = ("xgrammar", "torchvision", "mistral_common", "cv2", "llguidance")


class _Absent(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] in ABSENT else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __version__="0")

    def exec_module(self, module):
        pass


@contextmanager
def importable(folder):
    """Make vLLM importable inside this context, with its caches in `folder`."""
    # transformers remembers its first answer, and so prepares images with Pillow.
    transformers.utils.is_torchvision_available()
    with (
        mock.patch.dict(os.environ, ENVIRONMENT, VLLM_CACHE_ROOT=str(folder)),
        mock.patch.object(sys, "meta_path", [*sys.meta_path, _Absent()]),
    ):
        from vllm.model_executor.models import registry

        # It inspects each model class in a fresh process, which would lack the absent packages.
        with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
            yield


def stock_configs():
    """Return a context that, on exit, removes the config classes that vLLM registered over those of transformers."""
    return mock.patch.dict(transformers.CONFIG_MAPPING._extra_content)
