"""`msrl plan`'s update phase against measured peak tensor memory: python -m benchmarks.planned_memory"""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.families import shape_of
from mindspeed_rl_port.memory.estimate import estimate
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.weights.opening import describe
from simulator.tiny import Probe, make_config, model_folder, running_actor

TOKENS, SAMPLES = 256, 4
MODEL = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "vocab_size": 1024}
FAMILIES = {
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"head_dim": 32, "num_experts": 8, "moe_intermediate_size": 64},
    "gpt_oss": {"head_dim": 32, "num_local_experts": 8, "intermediate_size": 128, "sliding_window": 32},
    "deepseek_v3": {
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "moe_intermediate_size": 64,
    },
}
SHARDED = {"use_distributed_optimizer": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
LORA = {"lora_target_modules": "all-linear"}
LAYOUTS = {
    "one rank": ("qwen2", {}),
    "bf16": ("qwen2", {"bf16": True}),
    "DP2, distributed optimizer": ("qwen2", {"dp": 2, **SHARDED}),
    "TP2": ("qwen2", {"tp": 2}),
    "TP2 + SP, QK norm": ("qwen3", {"tp": 2, "sp": True}),
    "PP2": ("qwen2", {"pp": 2}),
    "PP2, virtual": ("qwen2", {"pp": 2, "num_layers_per_virtual_pipeline_stage": 1}),
    "CP2 ring": ("qwen2", {"cp": 2}),
    "CP2 Ulysses": ("qwen2", {"cp": 2, "algo": "ulysses"}),
    "full recompute": ("qwen2", RECOMPUTE),
    "experts, EP2": ("qwen3_moe", {"dp": 2, "ep": 2, **SHARDED}),
    "latent attention, TP2 + SP": ("deepseek_v3", {"tp": 2, "sp": True, "moe_tp_extend_ep": True}),
    "windows and clamped experts, CP2 + EP2": ("gpt_oss", {"cp": 2, "ep": 2}),
    "LoRA": ("qwen2", LORA),
    "LoRA, TP2 + SP": ("qwen2", {"tp": 2, "sp": True, **LORA}),
    "LoRA, experts, EP2": ("qwen3_moe", {"dp": 2, "ep": 2, **SHARDED, **LORA}),
}


class LiveTensors(TorchDispatchMode):
    """Counts the bytes of every storage from the operation that makes it until it is freed."""

    def __init__(self):
        super().__init__()
        self._sizes, self._now, self.peak = {}, 0, 0
        gc.collect()
        self._see(gc.get_objects())

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self._see(tree_leaves(result))
        return result

    def _see(self, objects):
        for storage in (item.untyped_storage() for item in objects if issubclass(type(item), torch.Tensor)):
            if id(storage) not in self._sizes and storage.device.type == "cpu":
                self._sizes[id(storage)] = storage.nbytes()
                self._now += storage.nbytes()
                weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self._now)

    def _free(self, key):
        self._now -= self._sizes.pop(key)


class Measured(Probe):
    def __init__(self, *args):
        gc.freeze()  # hides the tensors of whatever else the fork server has imported
        super().__init__(*args)

    def backward(self, *args):
        self._live = LiveTensors()
        with self._live:
            return super().backward(*args)

    def step(self, *args):
        with self._live:
            return super().step(*args)

    def peak(self):
        return self._live.peak


def planned_and_measured(family, layout):
    """Bytes on the fullest rank, in the second update: the first one makes Adam's moments."""
    run = {"seq_length": TOKENS, "global_batch_size": SAMPLES, "micro_batch_size": 1}
    config = make_config(model_folder(family, **MODEL | FAMILIES[family]), "sft", run, **layout)
    samples = weighted(ragged_batch([(8, [TOKENS - 8])] * SAMPLES, MODEL["vocab_size"]), token_level=True)
    with running_actor(config, Measured) as actor:
        for batch in (samples[:1], samples):
            actor.update(batch, sft_loss, lr=1e-6)
        measured = max(actor.group.call_all("peak"))
    shapes = {"actor": shape_of(describe("actor", config.actor)[0])}
    return estimate(config, shapes, None).total("update"), measured


if __name__ == "__main__":
    quiet_libraries()
    for name, case in LAYOUTS.items():
        planned, measured = (size / 2**20 for size in planned_and_measured(*case))
        print(f"| {name} | {planned:.1f} | {measured:.1f} | {planned / measured - 1:+.1%} |", flush=True)
