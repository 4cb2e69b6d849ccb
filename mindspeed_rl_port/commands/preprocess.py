"""`msrl preprocess`: tokenise a data set into .bin/.idx files."""

from collections.abc import Sequence

from mindspeed_rl_port.commands import parser_of
from mindspeed_rl_port.config.preprocess import load_job


def main(argv: Sequence[str]) -> int:
    parser = parser_of("preprocess")
    parser.add_argument("name", metavar="NAME", help="a file in configs/datasets/, or the path of your own")
    parser.add_argument("--config-dir", metavar="DIR", help="a folder to search first, with its datasets/")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="beats the file")
    args = parser.parse_intermixed_args(argv)
    job, lines = load_job(args.name, args.config_dir, args.overrides)
    print(*lines, sep="\n", flush=True)

    # These import torch, which takes seconds that a refused config should not cost.
    from mindspeed_rl_port.data.preprocess import preprocess
    from mindspeed_rl_port.run.quiet import quiet_libraries
    from mindspeed_rl_port.run.setup import open_tokenizer

    quiet_libraries()
    print(*preprocess(job, open_tokenizer(job.tokenizer_name_or_path, job.trust_remote_code)), sep="\n")
    return 0
