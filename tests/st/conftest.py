import pytest

from tests.support.preloaded import start_fork_server


@pytest.fixture(scope="session", autouse=True)
def _warm_fork_server(_own_cache):
    start_fork_server()
