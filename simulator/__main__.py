"""python -m simulator cuda|npu ARGS... runs `python ARGS...`, and its children, on simulated devices.

MSRL_SIMULATED_DEVICES says how many the machine has. The default is one.
"""

import os
import sys

from simulator.launch import IMPORT_PATHS, simulating

if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in IMPORT_PATHS:
        sys.exit(__doc__)
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], os.environ | simulating(sys.argv[1]))
