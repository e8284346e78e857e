"""What a Ray node that we start is given: the allocation's cores and memory, and a folder with a short path."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from garner_ray.execution import allocation

# Ray's own defaults, which it would apply to the whole machine.
_OBJECT_STORE_SHARE = 0.3
_MOST_OBJECT_STORE_BYTES = 200 * 10**9
_LEAST_OBJECT_STORE_BYTES = 80 << 20
_SHARED_MEMORY = Path("/dev/shm")
# A socket's path has at most 103 bytes, of which Ray takes up to 68.
_LONGEST_FOLDER_BYTES = 35


def node_sizes() -> dict[str, int]:
    """Return the allocation's `num_cpus`, `object_store_memory` and `memory`, under Ray's names for them."""
    memory = allocation.memory_bytes()
    objects = min(_OBJECT_STORE_SHARE * memory, _MOST_OBJECT_STORE_BYTES)
    if _SHARED_MEMORY.is_dir():
        objects = min(objects, 0.9 * shutil.disk_usage(_SHARED_MEMORY).free)
    objects = max(int(objects), _LEAST_OBJECT_STORE_BYTES)
    return {"num_cpus": allocation.cores(), "object_store_memory": objects, "memory": memory - objects}


@contextmanager
def short_path_to(folder: Path) -> Iterator[str]:
    """Make a folder, and give a path to it that leaves room for Ray's sockets: a link in `/tmp`, if its own is long."""
    folder.mkdir(parents=True, exist_ok=True)
    if len(os.fsencode(folder)) <= _LONGEST_FOLDER_BYTES:
        yield str(folder)
        return
    with tempfile.TemporaryDirectory(prefix="garner-", dir="/tmp") as private:
        link = Path(private, "ray")
        link.symlink_to(folder)
        yield str(link)
