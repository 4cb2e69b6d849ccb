"""One live run to a folder. The system drops the lock with its process, however that ends."""

import fcntl
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mindspeed_rl_port.errors import UserError

LOCK = ".msrl-run.lock"


@contextmanager
def hold_lock(folder: Path, note: Callable[[str], None]) -> Iterator[None]:
    with (folder / LOCK).open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.seek(0)
            raise UserError(
                f"Another run is using {folder} ({file.read().decode(errors='replace')}). "
                "Stop it, or set `megatron_training.save` to another folder."
            ) from None
        except OSError as error:
            note(f"{folder} cannot be locked ({error}), so nothing keeps a second run out of it.")
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        try:
            yield
        finally:
            with suppress(OSError):
                file.truncate(0)
