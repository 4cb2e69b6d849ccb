"""Chooses the answers that the report shows. Its work and its result are bounded, however large the logs."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

from mindspeed_rl_port.storage.files import parse_objects
from mindspeed_rl_port.tracking.conversations import Conversation, as_text, conversation_of

MOST_BYTES, MOST_LINES = 16 * 2**20, 4096  # that are read from the start of a file
MOST_GROUPS, MOST_ANSWERS = 8, 32  # that are shown of an iteration
MOST_HELD_OUT = 12
MOST_FAILURES, FAILED_ITERATIONS = 6, 3
Item = TypeVar("Item")


class Answer(NamedTuple):
    """A logged row. Earlier releases wrote only its group, prompt, response and reward."""

    group: str
    prompt: str
    response: str
    label: str
    source: str
    finish_reason: str
    cause: str
    place: str
    reward: float | None
    advantage: float | None
    scores: dict[str, float | None]  # None where the verifier does not apply
    remarks: dict[str, str]  # text that a verifier returned, such as a judge's reasons
    greedy: bool
    conversation: Conversation | None  # with an agent

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        texts: dict[str, Any] = {name: as_text(row.get(name)) for name in _TEXT_FIELDS}
        return cls(
            **texts,
            reward=_as_number(row.get("reward")),
            advantage=_as_number(row.get("advantage")),
            scores={name: _as_number(score) for name, score in _entries(row.get("scores"))},
            remarks={name: as_text(remark) for name, remark in _entries(row.get("remarks"))},
            greedy=bool(row.get("greedy")),
            conversation=conversation_of(row),
        )

    @property
    def merit(self) -> float:
        return -math.inf if self.reward is None else self.reward


_TEXT_FIELDS = [name for name, kind in Answer.__annotations__.items() if kind is str]


class Log(NamedTuple):
    file: str  # within the run folder
    iteration: int
    answers: list[Answer]
    is_whole: bool  # or else only its start was read


class Group(NamedTuple):
    answers: list[Answer]  # the best, the worst, and then others from better to worse
    size: int  # in the log


class Samples(NamedTuple):
    log: Log
    groups: list[Group]
    num_groups: int


class HeldOut(NamedTuple):
    logs: list[Log]  # of the first evaluation and the latest, or of the only one
    rows: list[tuple[Answer, ...]]  # a prompt's greedy answer in each of them
    changes: Counter[str]  # how many prompts' rewards "rose", "fell" or "stayed"


class Failures(NamedTuple):
    log: Log
    causes: Counter[str]
    answers: list[Answer]


class Shown(NamedTuple):
    samples: list[Samples]
    held_out: HeldOut
    failures: list[Failures]


def choose_answers(folder: Path) -> Shown:
    trained = _read_logs(folder, _first_and_latest(_files(folder, "rollouts", "iter")))
    evaluated = _read_logs(folder, _first_and_latest(_files(folder, "eval", "iter")))
    failed = _read_logs(folder, _files(folder, "rollouts", "failed")[-FAILED_ITERATIONS:])
    failures = map(_failures, [*reversed(failed), *reversed(evaluated)])
    return Shown(
        [_samples(log) for log in reversed(trained)],
        _held_out(evaluated),
        [found for found in failures if found.answers],
    )


def _samples(log: Log) -> Samples:
    groups = _grouped(log.answers, lambda answer: (answer.group, answer.prompt))
    chosen = _varied(groups, lambda group: group[0].source, MOST_GROUPS)
    shown = []
    for group in chosen:
        best, *others = sorted(group, key=lambda answer: -answer.merit)
        ranked = [best, *others[-1:], *others[:-1]]
        shown.append(Group(ranked[: MOST_ANSWERS // len(chosen)], len(group)))
    return Samples(log, shown, len(groups))


def _held_out(logs: list[Log]) -> HeldOut:
    greedy = [{(a.group, a.prompt): a for a in log.answers if a.greedy} for log in logs]
    if len(greedy) == 2 and not greedy[0].keys() & greedy[1].keys():  # the run was resumed with other data
        logs, greedy = logs[1:], greedy[1:]
    shared = [key for key in greedy[-1] if key in greedy[0]] if greedy else []
    rows = [tuple(answers[key] for answers in greedy) for key in shared]
    chosen = _varied(rows, lambda row: (row[-1].source, _change(row), row[-1].merit > 0), MOST_HELD_OUT)
    return HeldOut(logs, chosen, Counter(map(_change, rows)))


def _change(row: Sequence[Answer]) -> str:
    before, after = row[0].merit, row[-1].merit
    return "stayed" if after == before else "rose" if after > before else "fell"


def _failures(log: Log) -> Failures:
    failed = [answer for answer in log.answers if answer.cause]
    causes = Counter(answer.cause for answer in failed)
    failed.sort(key=lambda answer: -causes[answer.cause])
    return Failures(log, causes, _varied(failed, lambda answer: answer.cause, MOST_FAILURES))


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _varied(items: Iterable[Item], kind: Callable[[Item], Hashable], limit: int) -> list[Item]:
    """One of each kind in turn, so that a common kind cannot crowd out the others."""
    in_turn = chain.from_iterable(zip_longest(*_grouped(items, kind)))
    return list(islice((item for item in in_turn if item is not None), limit))


def _files(folder: Path, subfolder: str, prefix: str) -> list[tuple[int, str]]:
    """Found by name, since an iteration that ended the run has a file of failures and no metrics."""
    if not (folder / subfolder).is_dir():
        return []
    matches = map(re.compile(rf"{prefix}_(\d+)\.jsonl").fullmatch, os.listdir(folder / subfolder))
    return sorted((int(match[1]), f"{subfolder}/{match[0]}") for match in matches if match)


def _first_and_latest(files: list[Item]) -> list[Item]:
    return files[:1] + files[1:][-1:]


def _read_logs(folder: Path, files: Iterable[tuple[int, str]]) -> list[Log]:
    logs = []
    for iteration, name in files:
        with suppress(OSError), (folder / name).open("rb") as file:  # a live run may have taken it back
            answers = [Answer.of(row) for row in parse_objects(_first_lines(file))]
            logs.append(Log(name, iteration, answers, is_whole=not file.read(1)))
    return logs


def _first_lines(file: BinaryIO) -> Iterator[bytes]:
    lines = iter(lambda: file.readline(MOST_BYTES - file.tell()), b"")
    return islice(lines, MOST_LINES)


def _entries(value: object) -> Iterable[tuple[str, object]]:
    return value.items() if isinstance(value, dict) else ()


def _as_number(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
