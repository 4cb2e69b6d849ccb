"""The one file that a test of a machine leaves. It is written again after every step."""

import os
import platform
import time
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata

MOST_CHARACTERS = 20_000  # of one step's text
BAD = ("failed", "crashed", "hung", "not run")
_VARIABLES = ("CUDA_", "NCCL_", "NVTE_", "ASCEND_", "HCCL_", "PYTORCH_", "TORCH_")


@dataclass
class Result:
    outcome: str = "not run"  # or "passed", "skipped", "failed", "crashed" or "hung"
    seconds: float = 0.0
    text: str = ""
    figures: dict = field(default_factory=dict)


class Report:
    def __init__(self, path, kind):
        self.path, self.kind = path, kind
        self.machine = {}  # commands' outputs
        self.results = {}
        self._started = time.monotonic()
        self._packages = sorted({f"{found.name}=={found.version}" for found in metadata.distributions()})

    @property
    def passed(self):
        outcomes = {result.outcome for result in self.results.values()}
        return "passed" in outcomes and outcomes.isdisjoint(BAD)

    @property
    def summary(self):
        counts = Counter(result.outcome for result in self.results.values())
        parts = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        return (
            f"{'PASSED' if self.passed else 'FAILED'}: {parts}, in {time.monotonic() - self._started:.0f} s"
        )

    def write(self):
        results = self.results.items()
        head = [f"mindspeed_rl_port on {self.kind}, {time.strftime('%Y-%m-%d %H:%M %Z')}", self.summary]
        if os.environ.get("MSRL_SIMULATE"):
            head.append("This device is SIMULATED. It is not hardware, and the times below mean nothing.")
        sections = {
            "Results": "\n".join(
                f"{result.outcome:<8}{result.seconds:5.0f} s  {name}"
                + (f" ({result.text})" if result.outcome == "skipped" else "")
                for name, result in results
            ),
            "Figures": "\n".join(
                "\n".join([name, *(f"  {key}: {value}" for key, value in result.figures.items())])
                for name, result in results
                if result.figures
            ),
            **{
                f"{name} ({r.outcome})": _cut(r.text)
                for name, r in results
                if r.text and r.outcome != "skipped"
            },
            "Machine": f"Python {platform.python_version()}, {platform.platform()}, {os.cpu_count()} cores",
            **{command: _cut(output) for command, output in self.machine.items()},
            "Variables": "\n".join(
                f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)
            ),
            "Packages": "\n".join(self._packages),
        }
        body = [f"== {title} ==\n{text.strip()}" for title, text in sections.items() if text.strip()]
        self.path.write_text("\n\n".join(["\n".join(head), *body]) + "\n", "utf-8", "backslashreplace")


def _cut(text):
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
