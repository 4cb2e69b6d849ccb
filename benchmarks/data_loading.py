"""CPU time and extra memory to load generated prompts: python benchmarks/data_loading.py [ROWS ...]"""

import argparse
import json
import multiprocessing
import random
import resource
import tempfile
import time
from pathlib import Path

import psutil

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.load import load_examples

THINGS = ["apples", "stamps", "marbles", "books", "coins", "tickets", "bricks", "shells"]


def write_prompts(file: Path, rows: int) -> None:
    draw = random.Random(0)
    with file.open("w") as stream:
        for row in range(rows):
            start, more, thing = draw.randrange(10**4), draw.randrange(10**3), draw.choice(THINGS)
            question = f"A shop has {start} {thing} and buys {more} more. How many {thing} does it have now?"
            stream.write(json.dumps({"id": row, "question": question, "answer": start + more}) + "\n")


def measure(file: Path, tokenizer_name: str) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    run = {"load": tokenizer_name, "data_path": str(file)}
    config = config_from_dict({"megatron_training": run, "rl_config": {"n_samples_per_prompt": 2}}, "grpo")
    before, start = psutil.Process().memory_info().rss, time.process_time()
    train = load_examples(config, tokenizer).train
    seconds = time.process_time() - start
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return (
        f"{len(train):>9,} rows  {file.stat().st_size / 2**20:4.0f} MiB file  "
        f"{len(train[0].ids)} tokens in the first  {seconds:6.1f} CPU s  "
        f"{seconds / len(train) * 1e6:4.0f} us a row  {extra / 2**20:4.0f} MiB extra at peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    for rows in arguments.rows:
        # A process for each size, because the peak never falls.
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            write_prompts(file := Path(folder, "prompts.jsonl"), rows)
            print(pool.apply(measure, (file, arguments.tokenizer)), flush=True)


if __name__ == "__main__":
    main()
