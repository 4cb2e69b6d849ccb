"""The groups that have started and are not yet trained, as a file in a checkpoint."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mindspeed_rl_port.packing.sample import Floats, Ints

IN_FLIGHT = "in_flight.npz"
_COLUMNS = {"ids": np.int32, "log_probs": np.float32, "versions": np.int32}


class SavedTurn(NamedTuple):
    ids: Ints
    log_probs: Floats
    versions: Ints
    finish_reason: Literal["stop", "length", "paused"]


SavedAttempt = Mapping[str, SavedTurn]  # by a digest of the request


class SavedGroup(NamedTuple):
    position: int  # of its row, in the stream of training rows
    version: int  # of the weights when it started
    attempts: Sequence[SavedAttempt]


def write_in_flight(folder: Path, groups: Sequence[SavedGroup]) -> None:
    """Each column holds all turns end to end, and an index gives their lengths."""
    index = [
        (position, version, [{key: (len(t.ids), t.finish_reason) for key, t in a.items()} for a in attempts])
        for position, version, attempts in groups
    ]
    turns = [turn for group in groups for attempt in group.attempts for turn in attempt.values()]
    columns: dict[str, Any] = {
        name: np.concatenate([np.zeros(0, dtype), *(getattr(turn, name) for turn in turns)], dtype=dtype)
        for name, dtype in _COLUMNS.items()
    }
    np.savez(folder / IN_FLIGHT, index=json.dumps(index).encode(), **columns)


def read_in_flight(folder: Path) -> list[SavedGroup]:
    with np.load(folder / IN_FLIGHT) as file:
        index, (ids, log_probs, versions) = json.loads(file["index"].item()), map(file.get, _COLUMNS)
    end = 0

    def next_turn(length: int, finish_reason: Literal["stop", "length", "paused"]) -> SavedTurn:
        nonlocal end
        span = slice(end, end := end + length)
        return SavedTurn(ids[span], log_probs[span], versions[span], finish_reason)

    return [
        SavedGroup(position, version, [{key: next_turn(*turn) for key, turn in a.items()} for a in attempts])
        for position, version, attempts in index
    ]
