"""Layouts that go through the vendor adapters: on stand-ins everywhere, and on the hardware where it is."""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.config.schema import RLConfig
from mindspeed_rl_port.trainers.roles import start_roles, weighted
from mindspeed_rl_port.verify.compare import ragged_batch
from tests.tiny import GROUPS, VOCAB, Probe, actor_source

OVERLAP = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
LAYOUTS = {
    "one rank": ("llama", {}),
    "ring 3, padded rows": ("qwen3", {"cp": 3, "rl": {"use_remove_padding": False}, **RECOMPUTE}),
    "TP + SP x ring": ("qwen2", {"tp": 2, "sp": True, "cp": 2}),
    "TP x PP": ("qwen2", {"tp": 2, "pp": 2}),
    "hybrid CP": ("llama", {"cp": 4, "algo": "hybrid"}),
    "EP, overlapped": (
        "qwen3_moe",
        {"dp": 2, "ep": 2, "ddp_bucket_size": 500, "recompute_activation_function": True, **OVERLAP},
    ),
    "MLA, split experts x Ulysses": ("deepseek_v3", {"tp": 2, "sp": True, "cp": 2, "algo": "ulysses"}),
}
ASCEND_FUSIONS = dict.fromkeys(
    ("use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "moe_grouped_gemm"), True
)
TRANSFORMER_ENGINE = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}
LOSS = partial(policy_loss, rl=RLConfig(), kl_coef=0.0)


def start_actor(config, cluster, worker=Probe):
    return start_roles(config, {"actor": actor_source(config)}, cluster, worker)["actor"]


def batch():
    samples = ragged_batch(GROUPS, VOCAB)
    targets = {"advantage": 1.0, "old_log_prob": -4.0, "ref_log_prob": -4.0, "sampler_log_prob": -4.0}
    return weighted([sample.with_targets(**targets) for sample in samples], token_level=True)


def host_transfers(config, cluster, worker):
    """Rank 0's count of everything in a forward and backward pass that would make a device wait."""
    actor = start_actor(config, cluster, worker)
    actor.update(batch(), LOSS, lr=1e-3)
    return actor.group.call_all("apply", "actor", _count_transfers, batch())[0]


class _Transfers(TorchDispatchMode):
    """It cannot tell host tensors from device ones, so it counts both. Vendor operators are opaque to it."""

    READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "repeat_interleave", "_unique2")

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        masked = name == "index" and any(i is not None and i.dtype == torch.bool for i in args[1])
        if masked or name in self.READS:
            self.counts[name] += 1
        return function(*args, **(kwargs or {}))

    def counting(self, name, function):
        def counted(*args, **kwargs):
            if "simulator" not in sys._getframe(1).f_code.co_filename:
                self.counts[name] += max(sum(map(torch.is_tensor, tree_leaves(args))), 1)
            return function(*args, **kwargs)

        return counted


def _count_transfers(engine, samples):
    mode = _Transfers()
    with ExitStack() as stack:
        reads = [(torch.Tensor, name) for name in ("tolist", "numpy", "cpu")]
        for owner, name in (*reads, (torch, "tensor"), (torch, "as_tensor"), (torch, "from_numpy")):
            stack.enter_context(patch.object(owner, name, mode.counting(name, getattr(owner, name))))
        stack.enter_context(mode)
        engine.backward([samples], LOSS, total_tokens=1)
        engine.optimizer.prepare_grads()
        engine.optimizer.get_grad_norm()
    return mode.counts
