from importlib.util import find_spec

import pytest

# These run in an environment of their own: `make test-vllm`.
collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]


# Each of these two replaces vLLM's kernels in its own way, so a module uses only one.
@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Yield a function that loads a checkpoint with vLLM."""
    from tests.engines.vllm import loader

    with loader.engine(tmp_path_factory.mktemp("vllm")):
        yield loader.load


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Yield a function that starts the whole engine on a checkpoint."""
    from tests.engines.vllm import engine

    with engine.on_cpu(tmp_path_factory.mktemp("vllm")):
        yield engine.serve
