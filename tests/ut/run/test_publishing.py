"""A checkpoint whose ranks cannot be called, because they have failed or are busy."""

import time
from types import SimpleNamespace

import pytest

from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.run import publishing


@pytest.fixture
def roles(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "LONGEST_STALL_S", 0.05)
    monkeypatch.setattr(publishing, "worker_groups", lambda roles: [role.group for role in roles.values()])
    (tmp_path / "actor").mkdir()
    (tmp_path / "actor/0.writing").touch()
    (tmp_path / "actor/__0_0.distcp").write_bytes(b"half")
    return {"actor": SimpleNamespace(group=SimpleNamespace(size=1, usable=False))}


def test_it_is_given_up_once_a_failed_groups_files_stop_growing(tmp_path, roles):
    with pytest.raises(RunError, match="stopped growing"):
        publishing.Publication(tmp_path, roles, pytest.fail, timeout_s=30).wait()


def test_a_busy_groups_file_may_take_long_to_reach_the_disk(tmp_path, roles, monkeypatch):
    monkeypatch.setattr(publishing, "write_index", lambda folder, ranks: None)
    publication = publishing.Publication(tmp_path, roles, lambda: "checkpoint", timeout_s=30)
    time.sleep(10 * publishing.LONGEST_STALL_S)
    (tmp_path / "actor/0.writing").rename(tmp_path / "actor/0.written")
    assert publication.close() == "checkpoint"
