"""`msrl report`: rebuild a run folder's report.html."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.tracking.report import Report


def main(argv: Sequence[str]) -> int:
    parser = parser_of("report", allow_abbrev=True)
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
