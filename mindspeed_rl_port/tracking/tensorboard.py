"""The metrics as TensorBoard's scalars."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any


class TensorBoard:
    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "tensorboard"
        self._writer: Any = None
        # The writer's thread raises each failure twice: in `log`, and to this hook, which prints a traceback.
        self._outer_hook, threading.excepthook = threading.excepthook, self._on_thread_error

    def log(self, iteration: int, metrics: Mapping[str, float]) -> None:
        from torch.utils.tensorboard import SummaryWriter  # only a run that trains may import torch

        if not self._folder.exists():
            self._close()
        try:
            # What an earlier start logged from this iteration on is hidden. The suffix marks a file as ours.
            self._writer = self._writer or SummaryWriter(
                self._folder, purge_step=iteration, filename_suffix=".msrl"
            )
            for name, value in metrics.items():
                self._writer.add_scalar(f"train/{name}", value, iteration)
            self._writer.flush()
        except Exception:
            self._close()  # a writer that has failed stays so, and the next iteration gets a new one
            raise

    def finish(self, error: BaseException | None) -> None:
        self._close()
        threading.excepthook = self._outer_hook

    def _close(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(Exception):  # `log` has flushed all that could be written
                writer.close()
        for thread in filter(_is_failed_writer, threading.enumerate()):
            thread.join()

    def _on_thread_error(self, failure: threading.ExceptHookArgs) -> None:
        if not _is_failed_writer(failure.thread):
            self._outer_hook(failure)


def _is_failed_writer(thread: threading.Thread | None) -> bool:
    return type(thread).__module__.startswith("tensorboard.") and bool(getattr(thread, "exception", None))
