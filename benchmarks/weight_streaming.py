"""A rank's peak extra memory while loading and exporting: python -m benchmarks.weight_streaming"""

import math
import shutil
import tempfile
from collections import deque
from functools import partial
from pathlib import Path

import torch

from benchmarks.resident import peak_mib, resident_mib, return_freed_memory
from mindspeed_rl_port.engine import engine
from mindspeed_rl_port.engine.training_state import blocks_to_save
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.memory.working_sizes import BUCKET_BYTES
from mindspeed_rl_port.models.architecture import read_architecture, tensor_shapes
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.weights.block_writing import BlockWrite, write_index
from mindspeed_rl_port.weights.export import export
from mindspeed_rl_port.weights.safetensors import write_weights
from simulator.tiny import make_config, running_actor

MODEL = {
    "model_type": "qwen2",
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 32000,
}


class Measured(Worker):
    def __init__(self, *args):
        load_model, self._extra = engine.load_model, {}

        def measured(*args):
            loaded = []
            self._extra["load"] = peak_mib(lambda: loaded.append(load_model(*args))) - resident_mib()
            return loaded.pop()

        engine.load_model = measured
        super().__init__(*args)

    def extra_mib(self, folder):
        actor = self.engines["actor"]
        return self._extra | {
            "stream": growth_mib(lambda: deque(actor.weights(), maxlen=0)),
            "save": growth_mib(lambda: BlockWrite(blocks_to_save(actor, False), folder, background=False)),
        }


def growth_mib(action):
    before = resident_mib()
    return peak_mib(action) - before


def save_model(folder):
    architecture = read_architecture(MODEL, "the benchmark")
    shapes = tensor_shapes(architecture, value_head=False)
    architecture.save_pretrained(folder)
    sizes = {name: 4 * math.prod(shape) for name, shape in shapes.items()}
    write_weights(sizes, lambda name: torch.ones(shapes[name]), folder, 2 << 30)
    return sum(sizes.values())


if __name__ == "__main__":
    quiet_libraries()
    return_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        print(f"model {save_model(Path(folder)) >> 20} MiB, bucket {BUCKET_BYTES >> 20} MiB")
        for sizes in ({}, {"tp": 2, "pp": 2}):
            config = make_config(folder, "sft", **sizes)
            with tempfile.TemporaryDirectory() as saved, tempfile.TemporaryDirectory() as exported:
                with running_actor(config, Measured) as actor:
                    ranks = actor.group.call_all("extra_mib", Path(saved))
                write_index(Path(saved), len(ranks))
                extra = {phase: max(rank[phase] for rank in ranks) for phase in ranks[0]}
                shutil.copy(Path(folder, "config.json"), saved)  # it names the family
                extra["export"] = growth_mib(partial(export, Path(saved), Path(exported)))
            print(sizes or "one rank", *(f"{phase} {mib:.0f} MiB" for phase, mib in extra.items()), sep="  ")
