import json

import pytest

from quantize.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def as_json(cli):
    def call(*arguments, status=0):
        found, out, error = cli(*arguments, "--json")
        assert found == status, error or out
        return json.loads(out)

    return call


@pytest.fixture
def refused(cli):
    """The message of a command that exits 2."""

    def call(*arguments):
        status, out, error = cli(*arguments)
        assert (status, out) == (2, "")
        return error

    return call
