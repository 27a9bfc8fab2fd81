"""Running tests as a part. Each result is a figure, so none is lost if the part is killed."""

import importlib.util
import os
import sys

import pytest

from benchmarks.gpu.figures import DRY_RUN
from benchmarks.gpu.figures import report as report_figure

MOST_WORKERS = 8


class Reporter:
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid.removeprefix("tests/gpu/")
        if report.failed:
            errors = [
                line[1:].strip() for line in report.longreprtext.split("\n") if line[:2] == "E "
            ]
            summary = " ".join(errors or [report.longreprtext])[:300]
            report_figure(case=name, failed=summary, traceback=report.longreprtext)
        elif report.skipped or report.when == "call":
            report_figure(case=name, outcome=report.outcome)


def run(*arguments: str) -> None:
    sys.exit(pytest.main([*arguments, "-q", "--tb=short", "-rs"], plugins=[Reporter()]))


def in_parallel(*arguments: str) -> None:
    """All of tests/gpu, less what `arguments` leave out. Most of their time is compiling."""
    can_spread = importlib.util.find_spec("xdist") and not DRY_RUN
    workers = ["-n", str(min(MOST_WORKERS, os.cpu_count() or 1))] if can_spread else []
    run("tests/gpu", *workers, *arguments)
