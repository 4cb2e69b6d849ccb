"""A rank's peak extra memory while loading and exporting: python -m benchmarks.weight_streaming"""

import math
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.resident import peak_mib, resident_mib, return_freed_memory
from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands.quiet import quiet_libraries
from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.models.architecture import read_architecture, tensor_shapes
from mindspeed_rl_port.models.files import write_weights
from mindspeed_rl_port.models.stream import BUCKET_BYTES
from tests.tiny import actor_source, make_config

MODEL = {
    "model_type": "qwen2",
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 32000,
}


class Measured(Worker):
    """Holds the model as a frozen reference, so that no optimizer state hides the peak."""

    def __init__(self, *args):
        self._loading = peak_mib(partial(super().__init__, *args)) - resident_mib()
        self.engines["actor"] = self.engines["ref"]

    def extra_mib(self, folder):
        before = resident_mib()
        return self._loading, peak_mib(partial(self.export, folder)) - before


def save_model(folder):
    architecture = read_architecture(MODEL, "the benchmark")
    shapes = tensor_shapes(architecture, value_head=False)
    architecture.save_pretrained(folder)
    write_weights(
        ((name, torch.ones(shape, dtype=torch.bfloat16)) for name, shape in shapes.items()), folder, 2 << 30
    )
    return 2 * sum(map(math.prod, shapes.values()))


if __name__ == "__main__":
    quiet_libraries()
    return_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        print(f"model {save_model(Path(folder)) >> 20} MiB, bucket {BUCKET_BYTES >> 20} MiB")
        for sizes in ({}, {"tp": 2, "pp": 2}):
            config = make_config(folder, run={"bf16": True}, **sizes)
            factory = partial(Measured, config, {"ref": actor_source(config)}, "cpu")
            with ForkedCluster() as cluster, tempfile.TemporaryDirectory() as target:
                extras = cluster.start(factory, config.actor.num_ranks).call_all("extra_mib", Path(target))
            loading, exporting = (
                ", ".join(f"{mib:.0f}" for mib in phase) for phase in zip(*extras, strict=True)
            )
            print(f"{sizes or 'one rank'}: MiB by rank, loading {loading}; exporting {exporting}", flush=True)
