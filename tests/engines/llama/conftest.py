import pytest

from tests.engines.llama import programs


@pytest.fixture(autouse=True)
def _installed():
    if not programs.find("perplexity"):
        pytest.skip("needs llama.cpp, which `make test` installs where there is micromamba")
