"""Tokenise a data set into .bin/.idx files: python cli/preprocess_data.py NAME [key=value ...]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a bare checkout runs
    from mindspeed_rl_port.commands.main import main

    sys.exit(main(["preprocess", *sys.argv[1:]]))
