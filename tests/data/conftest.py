import pytest

from tests.data.helpers import byte_encoder


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return byte_encoder(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def bare_encoder(tmp_path_factory):
    """No BOS and no template."""
    return byte_encoder(tmp_path_factory.mktemp("tokenizer"), None, bos=False)
