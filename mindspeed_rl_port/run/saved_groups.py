"""The groups that have started and are not yet trained, as a file in a checkpoint."""

import json
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from mindspeed_rl_port.packing.routes import Routes
from mindspeed_rl_port.packing.sample import Floats, Ints

IN_FLIGHT = "in_flight.npz"
_COLUMNS = {"ids": np.int32, "log_probs": np.float32, "versions": np.int32}


class SavedTurn(NamedTuple):
    ids: Ints
    log_probs: Floats
    versions: Ints
    finish_reason: Literal["stop", "length", "paused"]
    routes: Routes | None = None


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
    np.savez(folder / IN_FLIGHT, index=json.dumps(index).encode(), **columns, **_route_arrays(turns))


def _route_arrays(turns: Sequence[SavedTurn]) -> dict[str, Any]:
    """An index row has a turn's number, its new rows, and those that it keeps of the row before's turn."""
    index, parts, latest = [], [], None
    for number, turn in enumerate(turns):
        if routes := turn.routes:
            stored = routes if routes.earlier is latest else routes.after(latest)
            index.append((number, len(stored.own), stored.kept))
            parts.append(stored.own)
            latest = routes
    return {"route_index": np.array(index), "routes": np.concatenate(parts)} if parts else {}


def _read_routes(index: Ints, rows: Ints) -> dict[int, Routes]:
    by_turn, latest, end = {}, None, 0
    for number, length, kept in index.tolist():
        own = rows[end : (end := end + length)].copy()  # a view would keep every group's routes alive
        by_turn[number] = latest = Routes(own, latest if kept else None, kept)
    return by_turn


def read_in_flight(folder: Path) -> list[SavedGroup]:
    with np.load(folder / IN_FLIGHT) as file:
        index, (ids, log_probs, versions) = json.loads(file["index"].item()), map(file.get, _COLUMNS)
        routes = _read_routes(file["route_index"], file["routes"]) if "routes" in file else {}
    end, numbers = 0, count()

    def next_turn(length: int, finish_reason: Literal["stop", "length", "paused"]) -> SavedTurn:
        nonlocal end
        span = slice(end, end := end + length)
        return SavedTurn(ids[span], log_probs[span], versions[span], finish_reason, routes.get(next(numbers)))

    return [
        SavedGroup(position, version, [{key: next_turn(*turn) for key, turn in a.items()} for a in attempts])
        for position, version, attempts in index
    ]
