import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and "slow" not in item.config.getoption("markexpr"):
        pytest.skip("it compiles hundreds of programs: run it with -m slow")
