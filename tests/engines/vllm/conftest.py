from importlib.util import find_spec

import pytest

# These run in an environment of their own: `make test-vllm`.
collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Loads a checkpoint with vLLM."""
    from tests.engines.vllm import loader

    with loader.engine(tmp_path_factory.mktemp("vllm")):
        yield loader.load
