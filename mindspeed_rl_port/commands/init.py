"""`msrl init`: a config, a reward and a few rows that train as they are."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.errors import UserError, write_failure

STARTER = Path(__file__).with_name("starter")
FILES = ("config.yaml", "reward.py", "train.jsonl", "valid.jsonl")


def main(argv: Sequence[str]) -> int:
    parser = parser_of("init")
    parser.add_argument("folder", metavar="DIR", help="it is made if need be, and its files are kept")
    folder = Path(parser.parse_args(argv).folder).expanduser().absolute()
    if taken := [name for name in FILES if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already has {', '.join(taken)}. Nothing was written. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in FILES:
            with (folder / name).open("xb") as file:
                file.write((STARTER / name).read_bytes())
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {write_failure(error)}. Name another folder.") from error
    print(f"Wrote {', '.join(FILES)} to {folder}. Train with:\n")
    print(f"  msrl train --config-name {shlex.quote(str(folder / 'config.yaml'))}")
    return 0
