"""`msrl report`: rebuild a run folder's report.html."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.tracking.report import Report

SUMMARY = "Rebuild report.html from a run folder's metrics and samples."


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="msrl report", description=SUMMARY)
    parser.add_argument("folder", type=Path, help="the run's `save` folder")
    folder = parser.parse_args(argv).folder.expanduser().absolute()
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} has no metrics.jsonl. Name the folder that a run's `save` named.")
    try:
        report = Report(folder)
        report.write()
    except OSError as error:
        kind = UserError if isinstance(error, FileExistsError | PermissionError) else RunError
        raise kind(f"Cannot write {folder / 'report.html'}: {error}.") from None
    print(report.file)
    return 0
