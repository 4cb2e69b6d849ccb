"""Train with GRPO: python cli/train_grpo.py --config-name NAME [section.key=value ...]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that a bare checkout runs
    from mindspeed_rl_port.commands.main import main

    sys.exit(main(algorithm="grpo"))
