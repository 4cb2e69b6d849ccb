"""The report: one page with no scripts and nothing to fetch, made from run folders alone."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

import jinja2
import yaml

from mindspeed_rl_port.storage.files import write_atomically
from mindspeed_rl_port.tracking import charts, tables
from mindspeed_rl_port.tracking.answers import choose_answers
from mindspeed_rl_port.tracking.display import printable
from mindspeed_rl_port.tracking.run_log import RunLog
from mindspeed_rl_port.tracking.topics import draw_sections

PAGE = "report.html"
LONGEST_TEXT, LONGEST_NAME = 6000, 200


class Report:
    """Of one run, by default in its folder, or a comparison of several."""

    def __init__(self, *folders: Path, file: Path | None = None) -> None:
        self.file = file or folders[0] / PAGE
        self._compares = len(folders) > 1
        # A page says what wrote it, and is replaced only by another of its kind.
        self._generator = "msrl report: comparison" if self._compares else "msrl report"
        distinct: dict[Path, Path] = {}  # a shell's pattern may match both a run and a link to it
        for folder in folders:
            distinct.setdefault(folder.resolve(), folder.absolute())
        self._runs = [RunLog(folder) for folder in distinct.values()]
        self._page = _templates().get_template("report.html.jinja")

    def add(self, iteration: int, metrics: Mapping[str, float]) -> list[str]:
        """Takes in an iteration of a live run, and returns the warnings that it calls for."""
        return self._runs[0].add(iteration, metrics)

    def write(self) -> None:
        """Replaces the page in one step. Raises OSError, also rather than replace someone else's file."""
        self._refuse_to_overwrite()
        page = self._render(self._runs).encode()
        # `msrl report` may be writing while the run does.
        write_atomically(self.file, page, draft=self.file.with_name(f".report.{os.getpid()}.tmp"))

    def _refuse_to_overwrite(self) -> None:
        folder = self.file.parent
        is_own = not self._compares and self.file.name == PAGE and folder.samefile(self._runs[0].folder)
        if not is_own and self.file.name == PAGE and (folder / "metrics.jsonl").exists():
            raise FileExistsError("that is the place of a run's own report")
        if self.file.exists():
            with self.file.open("rb") as old:
                start = old.read(300)
            if f'<meta name="generator" content="{self._generator}">'.encode() in start:
                return
            if not is_own:
                raise FileExistsError("the file that is there is not an earlier page of this kind")
            if start:
                raise FileExistsError("a run did not write the file that is there. Move it")

    def _render(self, runs: Sequence[RunLog]) -> str:
        names = tables.run_names([run.folder for run in runs])
        is_trained = any(run.iteration for run in runs)
        return self._page.render(
            generator=self._generator,
            compares=self._compares,
            runs=runs,
            names=names,
            written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
            sections=list(draw_sections(runs, names, self._compares)) if is_trained else [],
        )


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=_spelled_out,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(plot=charts, tables=tables, choose_answers=choose_answers)
    templates.filters.update(number=charts.number, text=_text, name=_name, yaml=_yaml)
    return templates


def _spelled_out(value: object) -> object:
    """Applied to all that a template prints, so no text can hide in control codes or turn the line round."""
    return printable(value) if type(value) is str else value  # a macro's result is a subclass, and is done


def _text(text: str, longest: int = LONGEST_TEXT) -> str:
    if (extra := len(text) - longest) > 0:
        return f"{text[: longest // 2]}\n[... {extra} characters ...]\n{text[-longest // 2 :]}"
    return text


def _name(name: str, longest: int = LONGEST_NAME) -> str:
    half = longest // 2
    return printable(f"{name[:half]}...{name[-half:]}" if len(name) > longest else name, keep="")


def _yaml(config: object) -> str:
    return yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
