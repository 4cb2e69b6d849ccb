"""Layouts that go through the vendor adapters: on the simulated device, and on the hardware where it is."""

from functools import partial

from mindspeed_rl_port.algorithms.losses import policy_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.config.schema.rl import RLConfig
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.verify.compare import ragged_batch
from tests.support.tiny import GROUPS, VOCAB, Probe, actor_source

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
    "windows and sinks x ring": ("gpt_oss", {"cp": 2}),
    "MLA, split experts x Ulysses": ("deepseek_v3", {"tp": 2, "sp": True, "cp": 2, "algo": "ulysses"}),
}
ASCEND_FUSIONS = dict.fromkeys(
    ("use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb", "moe_grouped_gemm"), True
)
TRANSFORMER_ENGINE = {"transformer_impl": "transformer_engine", "moe_grouped_gemm": True}
LOSS = partial(policy_loss, rl=RLConfig(), kl_coef=0.0)


class AllFused(Probe):
    """A form that gave way would pass every comparison."""

    def __init__(self, *args):
        super().__init__(*args)
        for engine in (offloader.engine for offloader in self.offloaders.values()):
            assert engine.fused.softmax and not engine.notices, engine.notices


def start_actor(config, cluster, worker=Probe):
    return start_roles(config, {"actor": actor_source(config)}, cluster, worker)["actor"]


def batch():
    samples = ragged_batch(GROUPS, VOCAB)
    targets = {"advantage": 1.0, "old_log_prob": -4.0, "ref_log_prob": -4.0, "sampler_log_prob": -4.0}
    return weighted([sample.with_targets(**targets) for sample in samples], token_level=True)
