"""Scalars for TensorBoard. Its own writer fails in a thread, where a run can neither catch nor mend that."""

import time
from collections.abc import Mapping
from pathlib import Path


class Curves:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Path | None = None

    def restart(self) -> None:
        """TensorBoard will drop what it has from the next iteration that is added, and from later ones."""
        self._file = None

    def add(self, iteration: int, metrics: Mapping[str, float]) -> None:
        """Begins a new file if the last one is gone, or may end in half a record."""
        # A run without TensorBoard does not pay for these.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        now, file, self._file = time.time(), self._file, None
        events = [Event(wall_time=now, step=iteration)]
        for name, value in metrics.items():
            events[0].summary.value.add(tag=f"train/{name}", simple_value=value)
        if file is None or not file.exists():
            self._folder.mkdir(exist_ok=True)
            file = self._folder / f"events.out.tfevents.{now:.6f}.msrl"
            events[:0] = [
                Event(wall_time=now, file_version="brain.Event:2"),
                Event(wall_time=now, step=iteration, session_log=SessionLog(status=SessionLog.START)),
            ]
        with file.open("ab") as stream:
            for event in events:
                RecordWriter(stream).write(event.SerializeToString())
        self._file = file
