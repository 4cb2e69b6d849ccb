"""simulator/site names this as a device's extension, so torch calls it at the end of its own import."""

import os


def on_import_of_torch() -> None:
    if kind := os.environ.get("MSRL_SIMULATE"):
        from simulator.install import install

        install(kind)
