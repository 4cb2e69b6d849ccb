"""`msrl export`: a checkpoint or an adapter as a Hugging Face folder, in one CPU process."""

from collections.abc import Sequence
from pathlib import Path

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.run.exporting import LoraOptions, export_checkpoint, role_folder


def main(argv: Sequence[str]) -> int:
    parser = parser_of("export")
    parser.add_argument(
        "checkpoint", help="a checkpoint, its critic/ folder, a run folder for its newest, or a LoRA adapter"
    )
    parser.add_argument("output", help="a folder that is new or empty")
    parser.add_argument("--best", action="store_true", help="take the run's best checkpoint by evaluation")
    parser.add_argument(
        "--skip-optimizer", action="store_true", help="check only the weights, which reads a third as much"
    )
    parser.add_argument("--adapter", action="store_true", help="LoRA: write PEFT's folder, and do not merge")
    parser.add_argument(
        "--base", default="", help="LoRA: the base model, if not the one that the adapter names"
    )
    parser.add_argument("--float32", action="store_true", help="LoRA: do not round the merged model to bf16")
    args = parser.parse_args(argv)
    source = role_folder(Path(args.checkpoint).expanduser().absolute(), args.best)
    target = Path(args.output).expanduser().resolve()
    lora = LoraOptions(args.adapter, args.base, args.float32)
    export_checkpoint(source, target, not args.skip_optimizer, lora, note=print)
    print(f"Exported {source} to {target}")
    return 0
