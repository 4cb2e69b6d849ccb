"""One live run to a folder. The system drops the lock with its process, however that ends."""

import os
import socket
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from mindspeed_rl_port.errors import Note, UserError, is_disk_full

LOCK = ".msrl-run.lock"


def hold_lock(folder: Path, note: Note) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / LOCK, on_acquired=_name_the_holder).acquire(blocking=False)
    except Timeout:
        raise UserError(
            f"Another run is using {folder} ({(folder / LOCK).read_text(errors='replace')}). "
            "Stop it, or set `megatron_training.save` to another folder."
        ) from None
    except OSError as error:
        if error.filename or is_disk_full(error):  # the fault is with the file, and not with locking
            raise
        note(f"{folder} cannot be locked ({error}), so nothing keeps a second run out of it.")
        return nullcontext()


def _name_the_holder(descriptor: int) -> None:
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
