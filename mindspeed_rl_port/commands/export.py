"""`msrl export`: a checkpoint as a Hugging Face folder, in one CPU process."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.run.exporting import export_checkpoint, role_folder


def main(argv: Sequence[str]) -> int:
    parser = parser_of("export")
    parser.add_argument("checkpoint", help="a checkpoint, its critic/ folder, or a run folder for its newest")
    parser.add_argument("output", help="a folder that is new or empty")
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint by evaluation")
    parser.add_argument(
        "--skip-optimizer", action="store_true", help="check only the weights, which reads a third as much"
    )
    args = parser.parse_args(argv)
    source = role_folder(Path(args.checkpoint).expanduser().absolute(), args.best)
    target = Path(args.output).expanduser().resolve()
    export_checkpoint(source, target, check_optimizer=not args.skip_optimizer)
    print(f"Exported {source} to {target}")
    return 0
