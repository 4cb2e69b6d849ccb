"""What a run shows in the terminal. Piped to a file, it is plain lines."""

import errno
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Self, TextIO, cast

from rich import box
from rich.console import Console, JustifyMethod
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Table
from rich.text import Text

LONGEST_TEXT = 240
ETA_WINDOW = 50  # iterations; responses lengthen as a run goes on, so old timings mislead
REWARD_METRICS = ("grpo/score/mean", "dapo/score/mean", "critic/score/mean")
# Control codes, line separators, overrides of the writing direction, and halves of surrogate pairs.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
Cell = str | float | None  # text, a reward, or None for a sample that failed


def printable(text: str, keep: str = "\n\t") -> str:
    """Text that cannot command a terminal: its control codes are spelled out, but for those in `keep`."""
    return UNPRINTABLE.sub(lambda m: m[0] if m[0] in keep else m[0].encode("unicode_escape").decode(), text)


class BestEffortStream:
    """An output stream whose failure never stops a run. Its reader may leave early, as `head` does."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            encoding = self._stream.encoding or "utf-8"
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()
        except OSError as error:
            # The pipe or terminal is gone for good. Other writers, and Python's last flush, would fail too.
            if error.errno in (errno.EPIPE, errno.EIO):
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._stream.fileno())
        return len(text)

    def flush(self) -> None:
        """Every write has been flushed."""


class PlainStream(BestEffortStream):
    """An output stream that only prints, whatever a file, a config or an exception put in the text."""

    def write(self, text: str) -> int:
        super().write(printable(text))
        return len(text)

    def isatty(self) -> bool:
        """So that no library sends styles, which would be spelled out."""
        return False


class Display:
    def __init__(self, total_iterations: int) -> None:
        self._total = total_iterations
        self._recent_seconds: deque[float] = deque(maxlen=ETA_WINDOW)
        output = sys.stdout and cast(TextIO, BestEffortStream(sys.stdout))  # None if stdout began closed
        self._console = Console(file=output, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            SpinnerColumn("line"),
            BarColumn(bar_width=30),
            MofNCompleteColumn(),
            TextColumn("{task.fields[eta]}", markup=False),
            TextColumn("{task.description}", style="dim", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._progress.add_task("starting", total=total_iterations, eta="")

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._progress.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._console.is_interactive:
            self._progress.stop()

    def note(self, text: str) -> None:
        for line in text.split("\n"):
            self._print(Text(printable(line, keep="")))

    def phase(self, name: str) -> None:
        """Name what is running now, beside the progress bar."""
        self._progress.update(self._task, description=name.replace("_", " "))

    def iteration(self, iteration: int, metrics: Mapping[str, float]) -> None:
        """One line for an iteration. Iteration 0 is the evaluation before training."""
        eta = self._eta(iteration, metrics)
        self._progress.update(self._task, completed=iteration, eta=eta)
        line = Text(f"{iteration:>{len(str(self._total))}}/{self._total}")
        for label, value in _figures(metrics):
            line.append(f"  {printable(label, keep='')} ").append(value, style="bold")
        for part in (_timings(metrics), "" if self._console.is_interactive else eta):
            line.append(f"  {part}" if part else "", style="dim")
        self._print(line)

    def _eta(self, iteration: int, metrics: Mapping[str, float]) -> str:
        if iteration > 0 and "timing/all" in metrics:
            self._recent_seconds.append(metrics["timing/all"] + metrics.get("timing/eval", 0.0))
        if not self._recent_seconds or iteration >= self._total:
            return ""
        minutes, seconds = divmod(round(fmean(self._recent_seconds) * (self._total - iteration)), 60)
        return f"ETA {minutes // 60}:{minutes % 60:02d}:{seconds:02d}"

    def scores(self, metrics: Mapping[str, float]) -> None:
        """A line for each, with its standard error."""
        names = [name for name in metrics if name.removesuffix("_stderr") not in metrics.keys() - {name}]
        width = max(map(len, names))
        for name in names:
            error = metrics.get(f"{name}_stderr")
            value = format(metrics[name], "g" if name == "eval/failed" else ".4f")
            self.note(
                f"{name:<{width}}  {value}" + ("" if error is None else f" (standard error {error:.4f})")
            )

    def table(self, title: str, headers: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        cells = [[self._cell(value) for value in row] for row in rows]
        if not cells:
            return
        self._print(Text(title, style="bold"))
        if not self._console.is_interactive:
            for row in cells:
                labelled = [f"{header}: {cell}" for header, cell in zip(headers, row, strict=True)]
                self.note("  " + " | ".join(labelled))
            return
        table = Table(box=box.HORIZONTALS, show_lines=True, border_style="dim")
        for header in headers:
            is_number = header == "Reward"
            side: JustifyMethod = "right" if is_number else "left"
            table.add_column(header, justify=side, no_wrap=is_number, overflow="fold")
        for row in cells:
            table.add_row(*map(Text, row))
        self._console.print(table)

    def _cell(self, value: Cell) -> str:
        if not isinstance(value, str):
            return "failed" if value is None else f"{value:.3g}"
        if len(value) > LONGEST_TEXT:  # the end holds the final answer
            value = f"{value[: LONGEST_TEXT // 2]} [...] {value[-LONGEST_TEXT // 2 :]}"
        return printable(value, keep="")

    def _print(self, line: Text) -> None:
        self._console.print(line, soft_wrap=True)


def _figures(metrics: Mapping[str, float]) -> list[tuple[str, str]]:
    rewards = [("reward", name, ".3f") for name in REWARD_METRICS if name in metrics]
    evaluations = [
        name
        for name in metrics
        if re.fullmatch(r"eval/(?!(failed|turns|tool_calls)$)[^/]*(?<!_stderr)", name)
    ]
    failures = filter(metrics.get, ("reward/failed", "eval/failed"))
    shown = [
        *(rewards if rewards or "distill/reverse_kl" in metrics else [("loss", "actor/loss", ".4f")]),
        ("reverse KL", "distill/reverse_kl", ".3f"),
        ("length", "response_length/mean", ".1f"),
        ("turns", "turns/mean", ".1f"),
        *([("tool errors", "tool_errors/ratio", ".0%")] if metrics.get("tool_errors/ratio") else []),
        ("staleness", "staleness/mean", ".1f"),
        ("ESS", "importance/ess", ".0%"),
        ("grad", "actor/grad_norm", ".3g"),
        *((name.replace("/", " ").removeprefix("reward "), name, "g") for name in failures),
        *((name.replace("/", " "), name, ".3f") for name in evaluations),
    ]
    return [(label, format(metrics[name], style)) for label, name, style in shown if name in metrics]


def _timings(metrics: Mapping[str, float]) -> str:
    seconds = {name.removeprefix("timing/"): metrics[name] for name in metrics if name.startswith("timing/")}
    total, evaluation = seconds.pop("all", None), seconds.pop("eval", None)
    phases = ", ".join(f"{name} {value:.1f}" for name, value in seconds.items() if value >= 0.05)
    parts = [
        "" if total is None else f"{total:.1f}s",
        f"({phases})" if phases else "",
        "" if evaluation is None else f"+{evaluation:.1f}s eval",
    ]
    return " ".join(part for part in parts if part)
