"""`msrl report`: rebuild a run folder's report.html, or draw several runs on one page."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.errors import RunError, UserError
from mindspeed_rl_port.tracking.report import PAGE, Report

COMPARISON = "comparison.html"


def main(argv: Sequence[str]) -> int:
    parser = parser_of("report", allow_abbrev=True)
    parser.add_argument("folders", nargs="+", type=_path, metavar="RUN", help="a run's `save` folder")
    parser.add_argument(
        "-o",
        "--output",
        type=_path,
        metavar="FILE",
        help=f"the page to write; by default RUN/{PAGE} for one run, and ./{COMPARISON} for several",
    )
    arguments = parser.parse_intermixed_args(argv)
    folders = arguments.folders
    for folder in folders:
        if not (folder / "metrics.jsonl").is_file():
            raise UserError(f"{folder} has no metrics.jsonl. Name the folder that a run's `save` named.")
    file = arguments.output or (folders[0] / PAGE if len(folders) == 1 else _path(COMPARISON))
    if file.suffix.lower() not in (".html", ".htm"):  # which also keeps it from the name of a run's file
        raise UserError(f"--output is {file}. Name a file that ends in .html.")
    if not file.parent.is_dir():
        raise UserError(f"Cannot write {file}: there is no folder {file.parent}. Create it first.")
    try:
        Report(*folders, file=file).write()
    except OSError as error:
        if isinstance(error, FileExistsError | PermissionError | IsADirectoryError):
            raise UserError(f"Cannot write {file}: {error}. --output names another file.") from None
        raise RunError(f"Cannot write {file}: {error}.") from None
    print(file)
    return 0


def _path(text: str) -> Path:
    path = Path(text).expanduser().absolute()
    return path.resolve() if path.name == ".." else path
