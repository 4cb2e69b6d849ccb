"""Keep from the terminal what a user cannot act on."""

import os

import huggingface_hub.utils
import transformers


def quiet_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # for the workers
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    levels = transformers.logging.get_log_levels_dict()
    transformers.logging.set_verbosity(levels[os.environ["TRANSFORMERS_VERBOSITY"]])
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.logging.set_verbosity_error()
