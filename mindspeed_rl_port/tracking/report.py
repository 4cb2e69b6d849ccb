"""report.html: one page with no scripts and nothing to fetch, made from the run folder alone."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any

import jinja2
import yaml

from mindspeed_rl_port.storage.files import read_metrics, read_objects, write_atomically
from mindspeed_rl_port.tracking import charts
from mindspeed_rl_port.tracking.diagnosis import Diagnosis
from mindspeed_rl_port.tracking.display import printable
from mindspeed_rl_port.tracking.history import Curve

SIGNATURE = b'<meta name="generator" content="msrl report">'
SAMPLES = 8  # of an iteration
LONGEST_TEXT = 6000
# Each chart's title and its metrics. A chart with none in this run is left out.
CHARTS = {
    "Reward": r"\w+/score/mean",
    "Evaluation": r"eval/(?!loss|failed).*",
    "Reward by verifier": r".*_rewards/mean",
    "Loss": r"actor/loss|eval/loss",
    "Preference accuracy": r"rewards/accuracies",
    "Implicit rewards": r"rewards/(margins|chosen|rejected)",
    "KL": r"actor/(kl_loss|ppo_kl)",
    "Entropy": r"actor/entropy",
    "Response length (tokens)": r"response_length/(mean|max)",
    "Gradient norm": r"\w+/grad_norm",
    "Value loss": r"critic/vf_loss",
    "Cut off, flat and clipped (share)": r"response_length/clip_ratio|reward/flat_groups|actor/pg_clipfrac",
    "Sampler against trainer (1 is equal)": r"rollout/logprob_error",
    "Learning rate": r"\w+/lr",
    "Seconds per iteration": r"timing/(all|rollout|update)",
}


class Report:
    def __init__(self, folder: Path) -> None:
        self.file = folder / "report.html"
        self._folder = folder
        self._config = _read_config(folder / "config.yaml")
        self._history: dict[str, Curve] = defaultdict(Curve)
        self._iteration = 0
        self._sampled: list[int] = []  # the first and the latest iteration with a rollout file
        is_quick_start = str(self._setting("megatron_training", "data_path")).startswith("builtin:")
        ignores_eos = bool(self._setting("generate_config", "sampling_config", "ignore_eos"))
        self._diagnosis = Diagnosis(cuts_on_purpose=is_quick_start or ignores_eos)
        loader = jinja2.FileSystemLoader(Path(__file__).parent)
        pages = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
        pages.filters.update(number=charts.number, duration=_duration, text=_text)
        self._page = pages.get_template("report.html.jinja")
        for iteration, metrics in read_metrics(folder):
            self.add(iteration, metrics)
        self._diagnosis.reported.clear()  # a resumed run's terminal has shown none

    def add(self, iteration: int, metrics: Mapping[str, float]) -> list[str]:
        """Takes in an iteration, and returns the warnings that it calls for."""
        self._iteration = iteration
        for name, value in metrics.items():
            self._history[name].add(iteration, float(value))
        if self._rollout_file(iteration).exists():
            self._sampled[1:] = [iteration]
        return self._diagnosis.add(iteration, metrics)

    def write(self) -> None:
        """Replaces the page in one step. Raises OSError, also rather than replace someone else's file."""
        if self.file.exists():
            with self.file.open("rb") as old:
                if (start := old.read(300)) and SIGNATURE not in start:
                    raise FileExistsError("a run did not write the file that is there. Move it")
        page = self._render().encode(errors="backslashreplace")
        # `msrl report` may be writing while the run does.
        write_atomically(self.file, page, draft=self._folder / f".report.{os.getpid()}.tmp")

    def _render(self) -> str:
        history = self._history
        drawn = []
        for title, pattern in CHARTS.items():
            if curves := {name: curve for name, curve in history.items() if re.fullmatch(pattern, name)}:
                drawn.append(charts.Chart(title, curves, self._iteration))
        seconds = {name[7:]: curve.total for name, curve in history.items() if name.startswith("timing/")}
        seconds.pop("all", None)
        ranks = sorted(int(m[1]) for name in history if (m := re.fullmatch(r"tokens/useful/dp(\d+)", name)))
        return self._page.render(
            name=self._folder.absolute().name,
            setting=self._setting,
            config=yaml.safe_dump(self._config, sort_keys=False, allow_unicode=True),
            iteration=self._iteration,
            written=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
            findings=self._diagnosis.findings.values(),
            plot=charts,
            charts=drawn,
            phases=sorted(((s, phase) for phase, s in seconds.items() if s > 0), reverse=True),
            tokens=[
                (rank, history[f"tokens/useful/dp{rank}"].total, computed.total)
                for rank in ranks
                if (computed := history.get(f"tokens/computed/dp{rank}")) and computed.total
            ],
            samples=[
                (iteration, list(islice(read_objects(self._rollout_file(iteration)), SAMPLES)))
                for iteration in reversed(self._sampled)
            ],
            latest=sorted((name, curve.latest) for name, curve in history.items()),
        )

    def _setting(self, *keys: str) -> Any:
        value: Any = self._config
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _rollout_file(self, iteration: int) -> Path:
        return self._folder / "rollouts" / f"iter_{iteration:07d}.jsonl"


def _read_config(file: Path) -> Any:
    """The curves are worth showing even without it."""
    try:
        return yaml.safe_load(file.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.2f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _text(value: object) -> str:
    text = str(value)
    if (extra := len(text) - LONGEST_TEXT) > 0:
        half = LONGEST_TEXT // 2
        text = f"{text[:half]}\n[... {extra} characters ...]\n{text[-half:]}"
    return printable(text)
