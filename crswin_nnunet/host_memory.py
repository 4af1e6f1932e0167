"""How much host memory is in use, within the limit of a container or a cluster job."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# controller in /proc/self/cgroup: the file with the limit, and the key of the anonymous memory in memory.stat
_CGROUP_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def get_spare_host_bytes() -> int:
    """Return how many bytes can be allocated before the machine, or any enclosing cgroup, is half full."""
    memory = psutil.virtual_memory()
    return min([memory.available - memory.total // 2, *(limit // 2 - used for limit, used in _read_cgroups())])


def _read_cgroups() -> Iterator[tuple[int, int]]:
    """Yield the limit and the used bytes of each cgroup, of version 1 or 2, that limits this process."""
    for line in _MEMBERSHIP_FILE.read_text().splitlines() if _MEMBERSHIP_FILE.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _CGROUP_FILES:
            continue
        limit_name, used_key = _CGROUP_FILES[controller]
        relative_path = Path(path.lstrip("/"))
        for directory in (_CGROUP_ROOT / controller / part for part in (relative_path, *relative_path.parents)):
            if (directory / limit_name).exists() and (limit := (directory / limit_name).read_text().strip()) != "max":
                yield int(limit), _read_used_bytes(directory / "memory.stat", used_key)


def _read_used_bytes(statistics_file: Path, key: str) -> int:
    try:
        return int(dict(map(str.split, statistics_file.read_text().splitlines()))[key])
    except (OSError, KeyError, ValueError):  # gVisor has a limit, but no statistics
        return psutil.Process().memory_info().rss
