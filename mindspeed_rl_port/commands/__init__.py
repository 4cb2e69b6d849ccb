"""The `msrl` commands."""

from argparse import ArgumentParser

COMMANDS = {
    "train": "Train with the algorithm that the config's stage names.",
    "eval": "Score the model in `load` on the held-out rows, and save every answer.",
    "check": "Validate and explain a config, without opening its model or data.",
    "plan": "Estimate memory in each phase, and say whether it fits the hardware.",
    "verify": "Compare the config's layout with plain transformers, in log-probs and every gradient.",
}
# These take no config. Each is a module here with `main(argv)`, imported only when it runs.
TOOLS = {
    "init": "Write a small config, a reward and a few rows to start from.",
    "export": "Turn a checkpoint into a Hugging Face folder.",
    "report": "Rebuild a run's report.html, or compare several runs on one page.",
    "preprocess": "Tokenise a data set into .bin/.idx files.",
    "eplb": "Make an expert map from token counts.",
    "doctor": "Test this machine's devices and kernels.",
}


def parser_of(command: str, allow_abbrev: bool = False) -> ArgumentParser:
    summary = (COMMANDS | TOOLS)[command]
    return ArgumentParser(prog=f"msrl {command}", description=summary, allow_abbrev=allow_abbrev)
