"""How much more of the host's memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By a cgroup's version: its folder, the file with its limit, and what it holds that cannot be reclaimed.
_V1 = "memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")
_V2 = "", "memory.max", ("anon", "shmem")


def free_host_bytes() -> int:
    """A container or a Slurm job may be allowed much less than its machine has free."""
    return min([psutil.virtual_memory().available, *_free_in_groups()])


def _free_in_groups() -> Iterator[int]:
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limit, held = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for folder in (_GROUPS / root / group for group in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such file, or "max"
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int((folder / limit).read_text()) - sum(int(counts.get(name, 0)) for name in held)
