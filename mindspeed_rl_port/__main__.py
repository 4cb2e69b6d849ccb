"""`python -m mindspeed_rl_port` is `msrl`."""

import sys

from mindspeed_rl_port.commands.main import main

if __name__ == "__main__":
    sys.exit(main())
