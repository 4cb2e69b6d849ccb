"""Make an expert map from token counts: python cli/eplb_generate_map_ds.py --help"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a bare checkout runs
    from mindspeed_rl_port.commands.main import main

    sys.exit(main(["eplb", *sys.argv[1:]]))
