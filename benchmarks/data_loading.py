"""Time and memory to load generated prompts: python benchmarks/data_loading.py [ROWS ...] [--dapo]

The time is all that a start spends on its data, with the digest by which a run is resumed.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet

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


def write_like_dapo(file: Path, rows: int) -> None:
    """DAPO-Math-17k's columns and rough length, with one block of rows a hundred times over, as there."""
    draw = random.Random(0)

    def row() -> dict[str, object]:
        facts = [f"A shop has {draw.randrange(10**4)} {draw.choice(THINGS)}." for _ in range(20)]
        return {
            "data_source": "math_dapo",
            "prompt": [{"content": " ".join([*facts, "How many things has it?"]), "role": "user"}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(draw.randrange(10**3)), "style": "rule-lighteval/MATH_v2"},
            "extra_info": {"index": str(uuid.UUID(int=draw.getrandbits(128)))},
        }

    block = pyarrow.Table.from_pylist([row() for _ in range(rows // 100)])
    with pyarrow.parquet.ParquetWriter(file, block.schema) as writer:
        for _ in range(100):
            writer.write_table(block)


def measure(file: Path, rows: int, tokenizer_name: str) -> str:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    run = {"load": tokenizer_name, "data_path": str(file)}
    config = config_from_dict({"megatron_training": run, "rl_config": {"n_samples_per_prompt": 2}}, "grpo")
    before, start, clock = psutil.Process().memory_info().rss, time.process_time(), time.perf_counter()
    train = load_examples(config, tokenizer).train
    seconds, elapsed = time.process_time() - start, time.perf_counter() - clock
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    return (
        f"{rows:>9,} rows  {len(train):>9,} kept  {file.stat().st_size / 2**20:4.0f} MiB file  "
        f"{len(train[0].ids)} tokens in the first  {elapsed:6.1f} s  {seconds:6.1f} CPU s  "
        f"{seconds / rows * 1e6:4.0f} us a row  {extra / 2**20:4.0f} MiB extra at peak"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dapo", action="store_true", help="a parquet file that holds each row 100 times")
    arguments = parser.parse_args()
    name, write = ("prompts.parquet", write_like_dapo) if arguments.dapo else ("prompts.jsonl", write_prompts)
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MSRL_CACHE"] = folder
            write(file := Path(folder, name), rows)
            for start in ("first start ", "second start"):
                # A process for each, because the peak never falls.
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(start, pool.apply(measure, (file, rows, arguments.tokenizer)), flush=True)


if __name__ == "__main__":
    main()
