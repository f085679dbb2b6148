"""A pytest plugin that lists every skip by its reason. With `--strict-skips`, an unexpected one fails the run."""

from collections import Counter, defaultdict

import pytest

EXPECTED = {"no GPU"}


class SkipReport:
    def __init__(self, strict):
        self.strict, self.skipped = strict, defaultdict(list)

    def pytest_runtest_logreport(self, report):
        if hasattr(report, "wasxfail"):
            self.skipped[f"expected to fail: {report.wasxfail}"].append(report.nodeid)
        elif report.skipped:
            self.skipped[report.longrepr[-1].removeprefix("Skipped: ")].append(report.nodeid)

    pytest_collectreport = pytest_runtest_logreport

    @property
    def refused(self):
        return self.skipped.keys() - EXPECTED if self.strict else set()

    def pytest_sessionfinish(self, session):
        if self.refused and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.skipped:
            terminalreporter.section("skipped")
        for reason, tests in sorted(self.skipped.items()):
            refused = reason in self.refused
            terminalreporter.line(f"{'UNEXPECTED: ' * refused}{reason} ({len(tests)})", red=refused, bold=True)
            places = Counter(test.partition("::")[0] if reason in EXPECTED else test for test in tests)
            for place, count in sorted(places.items()):
                terminalreporter.line(f"    {place}" + f" ({count})" * (count > 1))
