import gc

import pytest
import torch

from mindspeed_rl_port.run.quiet import quiet_libraries

# Test models are tiny, and the cores belong to the ranks.
torch.set_num_threads(1)
quiet_libraries()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MSRL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that tests import live to the end, so searching them for garbage only costs time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
