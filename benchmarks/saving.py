"""How long training waits for a checkpoint, in the background and not: python -m benchmarks.saving"""

import argparse
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

from mindspeed_rl_port.child import module_command
from mindspeed_rl_port.storage.files import read_metrics

ITERATIONS, INTERVAL = 12, 3


def measure(background: bool, overrides: list[str]) -> str:
    command = module_command("mindspeed_rl_port", "train", "--config-name", "sft_smollm2_135m_cpu")
    with tempfile.TemporaryDirectory() as folder:
        keys = {"save": folder, "save_interval": INTERVAL, "async_save": background}
        keys |= {"train_iters": ITERATIONS, "eval_iters": 0}
        command += [*(f"megatron_training.{key}={value}" for key, value in keys.items()), *overrides]
        output = subprocess.check_output(command, text=True)
        training = sum(metrics["timing/all"] for _, metrics in read_metrics(Path(folder)))
    *saves, _ = re.findall(r"in ([\d.]+)s \(training waited ([\d.]+)s\)", output)  # the last is waited for
    whole, waited = (statistics.median(map(float, column)) for column in zip(*saves, strict=True))
    return f"a save takes {whole:.1f} s, training waits {waited:.1f} s, all iterations take {training:.1f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    for background in (False, True):
        print(f"async_save={background}: {measure(background, parser.parse_args().overrides)}", flush=True)
