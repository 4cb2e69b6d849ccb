"""The environment under which every Python process gets a simulated accelerator as it imports torch."""

import json
import os
from pathlib import Path

_HERE = Path(__file__).resolve().parent
IMPORT_PATHS = {"cuda": [str(_HERE / "site")], "npu": [str(_HERE / "site"), str(_HERE / "ascend_site")]}
_RAY_RESOURCES = {"cuda": "GPU", "npu": "NPU"}


def simulating(kind: str, devices: int | None = None) -> dict[str, str]:
    count = devices or int(os.environ.get("MSRL_SIMULATED_DEVICES", "1"))
    paths = [str(_HERE.parent), *IMPORT_PATHS[kind], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "MSRL_SIMULATE": kind,
        "MSRL_SIMULATED_DEVICES": str(count),
        "PYTHONPATH": os.pathsep.join(paths),
        "RAY_OVERRIDE_RESOURCES": json.dumps({_RAY_RESOURCES[kind]: count}),
    }
