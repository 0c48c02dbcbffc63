"""CI fails on a skip that it does not expect."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest

def test_expected():
    pytest.skip("needs a GPU")

def test_called():
    pytest.skip("another reason")

@pytest.mark.skipif(True, reason="a third reason")
def test_marked():
    pass
"""


@pytest.mark.parametrize(
    ("expected", "status", "summary"), [("", 0, "4 skipped"), ("no disk|a GPU", 1, "1 failed, 1 skipped, 2 errors")]
)
def test_only_expected_skips_pass_once_some_are_listed(tmp_path, expected, status, summary):
    (tmp_path / "test_functions.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such_package')\n")
    environment = os.environ | {
        "EXPECTED_SKIPS": expected,
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.skips", "--continue-on-collection-errors"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == status and summary in done.stdout, done.stdout + done.stderr
