"""Test this machine's accelerator and write one report: python -m tests.hardware cuda|npu

This process imports neither torch nor the package, so it outlives whatever they do.
"""

import argparse
import json
import os
import shutil
import sys
import time
from importlib.util import find_spec
from pathlib import Path

from tests.hardware.command import Command
from tests.hardware.progress import MARK
from tests.hardware.report import Report, Result

MARKERS = {"cuda": "gpu", "npu": "npu"}
DEVICE_TOOLS = {"cuda": ["nvidia-smi"], "npu": ["npu-smi", "info"]}
CASES = "tests/st/devices/test_accelerators.py"
# These need Ray, vLLM or Transformer Engine. They come last, and the time limit of the whole spares them.
EXTRA_CASES = "tests/st/devices/test_accelerator_extras.py"
EXTRA_PATIENCE = 4
DOCTOR_PATIENCE = 12 if find_spec("fla") else 1  # Triton tunes that library's kernels, for minutes
# A machine's own pytest plug-ins may be slow to load, or change what a case does.
VARIABLES = {"HF_HUB_OFFLINE": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def run_command(arguments, limit_s):
    started = time.monotonic()
    with Command(arguments, VARIABLES) as command:
        status = command.status(limit_s)
        if status is None:
            command.abort()
        outcome = "hung" if status is None else "crashed" if status < 0 else "failed" if status else "passed"
        return Result(outcome, time.monotonic() - started, command.new_output())


class PytestRun:
    """One pytest process. It runs the cases that are left, until one ends the process or hangs."""

    def __init__(self, report, args, deadline):
        self._report, self._args, self._deadline = report, args, deadline
        self._name, self._result, self._output = None, Result(), ""  # of the case under way
        self._collected, self._since = False, time.monotonic()

    def run(self):
        """Returns whether another process should take over."""
        done = [f"--done={name}" for name, r in self._report.results.items() if r.outcome != "not run"]
        options = ["-m", MARKERS[self._args.kind], "-p", "tests.hardware.progress", "-p", "no:cacheprovider"]
        options += ["--capture=no", "--tb=short", "-qq", "--continue-on-collection-errors", *done]
        with Command([sys.executable, "-m", "pytest", *options, *self._args.cases], VARIABLES) as command:
            status = None
            while status is None and time.monotonic() < self._limit():
                status = command.status(0.2)
                self._take(command.new_output())
            if status is None:
                command.abort()
                self._take(command.new_output())
        out_of_time = status is None and self._limit() == self._deadline
        if self._name:
            self._finish("not run" if out_of_time else "hung" if status is None else "crashed")
            return True
        failures = any(result.outcome == "failed" for result in self._cases())
        if not out_of_time and not (self._collected and (status == 0 or (status == 1 and failures))):
            self._name = "pytest itself"
            self._finish("hung" if status is None else "failed")
        return False

    def _cases(self):
        return [result for name, result in self._report.results.items() if "::" in name]

    def _limit(self):
        if self._name is None:
            return self._since + self._args.case_seconds
        if self._name.startswith(EXTRA_CASES):
            return self._since + self._args.case_seconds * EXTRA_PATIENCE
        return min(self._since + self._args.case_seconds, self._deadline)

    def _take(self, text):
        self._output += text
        while (found := self._output.partition(MARK))[1] and "\n" in found[2]:
            line, _, rest = found[2].partition("\n")
            self._output = found[0]
            self._follow(json.loads(line))
            self._output += rest

    def _follow(self, event):
        match event["event"]:
            case "collected":
                self._collected = True
                self._report.results |= {name: Result() for name in event["cases"]}
                self._report.write()
            case "start":
                self._name, self._result, self._output = event["case"], Result(), ""
                self._since = time.monotonic()
            case "result":
                self._result = Result(
                    event["outcome"], 0, self._result.text + event["text"], event["figures"]
                )
            case "end":
                self._finish(self._result.outcome)

    def _finish(self, outcome):
        result, now = self._result, time.monotonic()
        result.outcome, result.seconds = outcome, now - self._since
        if outcome not in ("passed", "skipped"):
            result.text += f"\n\nIts output:\n{self._output.strip()}"
        record(self._report, self._name, result)
        self._name, self._result, self._output, self._since = None, Result(), "", now


def record(report, name, result):
    report.results[name] = result
    report.write()
    print(f"{result.outcome:<8}{result.seconds:5.0f} s  {name}", flush=True)


def parse():
    slowness = 20 if os.environ.get("MSRL_SIMULATE") else 1
    parser = argparse.ArgumentParser(prog="python -m tests.hardware", description=__doc__.partition(":")[0])
    parser.add_argument("kind", choices=MARKERS)
    parser.add_argument("cases", nargs="*", default=[CASES, EXTRA_CASES], help="files or ids, as for pytest")
    parser.add_argument("--report", type=Path, help="default: gpu-report.txt or npu-report.txt")
    parser.add_argument("--minutes", type=float, default=7.5 * slowness, help="the limit for all cases")
    parser.add_argument("--case-seconds", type=float, default=100 * slowness, help="the limit for each")
    return parser.parse_intermixed_args()


def main():
    args = parse()
    report = Report(args.report or Path(f"{MARKERS[args.kind]}-report.txt"), args.kind)
    report.path.parent.mkdir(parents=True, exist_ok=True)
    report.results["doctor"] = Result()
    report.write()
    for tool in (["git", "describe", "--always", "--dirty"], DEVICE_TOOLS[args.kind]):
        if shutil.which(tool[0]):
            report.machine[" ".join(tool)] = run_command(tool, 15).text
    doctor = [sys.executable, "-m", "mindspeed_rl_port", "doctor", "--device", args.kind]
    record(report, "doctor", run_command(doctor, args.case_seconds * DOCTOR_PATIENCE))
    deadline = time.monotonic() + 60 * args.minutes
    while PytestRun(report, args, deadline).run() and time.monotonic() < deadline:
        pass
    report.write()
    print(f"{report.summary}. Please send us {report.path.absolute()}")
    return int(not report.passed)


if __name__ == "__main__":
    sys.exit(main())
