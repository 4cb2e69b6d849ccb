"""Verifiers for runs of a random model. Grading processes import this, so it imports nothing heavy."""

import os
import signal
import time
import zlib
from pathlib import Path


def checksum(response, label, row):
    return zlib.crc32(response.encode()) % 1000 / 1000


def parity(response, label, row):
    return float(zlib.crc32(response.encode()) % 2)


def unclipped_loss(log_prob, old_log_prob, advantage):
    return -advantage * (log_prob - old_log_prob).exp()


def hanging_on_order(response, label, row):
    """Hangs once the file that the label names exists. If it holds a process id, that is signalled first."""
    order = Path(label)
    if order.exists():
        order.with_suffix(".seen").touch()
        if controller := order.read_text():
            os.kill(int(controller), signal.SIGTERM)
        time.sleep(600)
    return checksum(response, label, row)


def by_label(response, label, row):
    """The row's label says how to behave."""
    if label == "hang":
        time.sleep(600)
    if label == "raise" or (label == "flaky" and parity(response, label, row)):
        raise ValueError("no grade")
    return 0.35 if label == "constant" else checksum(response, label, row)
