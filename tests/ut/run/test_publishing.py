"""A checkpoint whose ranks can no longer be called."""

from types import SimpleNamespace

import pytest

from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.run import publishing


def test_it_is_given_up_once_a_failed_groups_files_stop_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "LONGEST_STALL_S", 0.05)
    monkeypatch.setattr(publishing, "worker_groups", lambda roles: [role.group for role in roles.values()])
    (tmp_path / "actor").mkdir()
    (tmp_path / "actor/0.writing").touch()
    (tmp_path / "actor/__0_0.distcp").write_bytes(b"half")
    roles = {"actor": SimpleNamespace(group=SimpleNamespace(size=1, usable=False))}
    with pytest.raises(RunError, match="stopped growing"):
        publishing.Publication(tmp_path, roles, pytest.fail, timeout_s=30).wait()
