"""`msrl verify`: the actor's and any teacher's layout against plain transformers."""

import re
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from mindspeed_rl_port.config.schema.config import Config
from mindspeed_rl_port.verify.errors import Check
from mindspeed_rl_port.verify.layout import compare_layout
from mindspeed_rl_port.verify.probe import ProbeWorker


def run(config: Config, tiny: bool, worker: type[ProbeWorker] = ProbeWorker) -> int:
    trials = compare_layout(config, tiny, lambda text: print(text, flush=True), worker)
    passed = [_report(checks, bf16) for bf16, checks in trials]
    return 0 if all(passed) else 1


def _report(checks: Sequence[Check], bf16: bool) -> bool:
    dtype, titles = ("bf16", ["Error", "Yardstick", "Tolerance"]) if bf16 else ("fp32", ["Error"])
    table = Table("Check", *titles, "Result", "Where", box=box.SIMPLE_HEAD, pad_edge=False)
    for check in checks:
        figures = (f"{getattr(check, title.lower()):.1e}" for title in titles)
        table.add_row(check.name, *figures, "ok" if check.passed else "DIFFERS", check.where)
    Console(markup=False, highlight=False, color_system=None, width=150).print(table)
    failed = [check for check in checks if not check.passed]
    if not failed:
        print(f"{dtype}: this layout matches transformers.", flush=True)
        return True
    print(f"{dtype}: MISMATCH, first in {failed[0].name}.")
    parameters = [check.where for check in failed if re.search("gradients|weight change", check.name)]
    if parameters:
        print(f"The first parameter that differs is {parameters[0]}.", flush=True)
    return False
