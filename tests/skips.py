"""A pytest plugin that fails each skip whose reason does not match the regular expression in EXPECTED_SKIPS.

.ci/run sets that variable. Without it, tests skip as usual.
"""

import os
import re

import pytest


def fail_unexpected_skip(report):
    expected = os.environ.get("EXPECTED_SKIPS")
    if expected and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if not re.search(expected, reason):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nThis skip is unexpected. Install what it needs, or list it in .ci/run."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))
