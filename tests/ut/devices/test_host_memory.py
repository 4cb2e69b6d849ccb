from types import SimpleNamespace

import pytest

from mindspeed_rl_port.devices import host_memory


@pytest.mark.parametrize(
    ("own", "files", "free"),
    [
        ("0::/", {}, 900),
        (
            "0::/job/step",
            {
                "job/memory.max": "500",
                "job/memory.stat": "anon 100\nfile 350\nshmem 20",
                "job/step/memory.max": "max",
                "job/step/memory.stat": "anon 50",
            },
            380,
        ),
        (  # in a container, whose own group is the root of what it sees
            "5:cpu,cpuacct:/other\n4:memory:/docker/a:b",
            {"memory/memory.limit_in_bytes": "600", "memory/memory.stat": "rss 1\ntotal_rss 200"},
            400,
        ),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_does_not(tmp_path, monkeypatch, own, files, free):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(host_memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=900))
    assert host_memory.free_host_bytes() == free
