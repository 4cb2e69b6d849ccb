"""LoRA's gradients are those of transformers with PEFT under every layout, and the base stays frozen."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.verify.forest import forest_batch
from tests.oracles.with_peft import PeftReference
from tests.support.device_cases import (
    ASCEND_FUSIONS,
    LAYOUTS,
    LOSS,
    OVERLAP,
    RECOMPUTE,
    TRANSFORMER_ENGINE,
    batch,
)
from tests.support.layout_cases import CASES, settings
from tests.support.simulated import Counted, FlashInFp32, match_transformers, simulated_config
from tests.support.tiny import (
    GROUPS,
    TIMEOUT_S,
    VOCAB,
    Probe,
    actor_source,
    assert_matches,
    lora_targets,
    make_config,
    model_folder,
    running_actor,
)

FOREST = forest_batch(VOCAB, first_group=len(GROUPS))
slow = pytest.mark.slow


def lora(targets="all-linear"):
    return {"lora_target_modules": targets, "lora_r": 3, "lora_alpha": 5}


@pytest.fixture
def against_peft(monkeypatch):
    monkeypatch.setattr("mindspeed_rl_port.verify.compare.Reference", PeftReference)


def case(name, family, targets, marks=slow, **sizes):
    return pytest.param(family, targets, sizes, id=name, marks=marks)


@pytest.mark.parametrize(
    ("family", "targets", "sizes"),
    [
        case("a part of a fused layer", "qwen2", "q_proj,v_proj,linear_fc1,o_proj", (), tp=2, **RECOMPUTE),
        case("MLA and split experts", "deepseek_v3", "all-linear", (), tp=2, sp=True),
        case("delta nets", "qwen3_5_moe_text", "all-linear", tp=2, sp=True),
        case("parts of a delta net's input", "qwen3_5_text", "in_proj_z,in_proj_a,k_proj", tp=2, cp=2),
        case("one A for a delta net's input", "qwen3_5_text", "in_proj,out_proj", tp=2, **RECOMPUTE),
        case("experts with biases", "gpt_oss", "all-linear", tp=2, sp=True, cp=2),
        case("whole experts", "qwen3_moe", "all-linear", tp=2, sp=True, moe_tp_extend_ep=True),
        case(
            "split experts, overlapped", "qwen3_moe", "linear_fc1,down_proj", dp=2, tp=2, sp=True, **OVERLAP
        ),
        case("recomputed MLPs", "deepseek_v3", "all-linear", recompute_activation_function=True),
        case("a swapped optimizer", "llama", "all-linear", swap_optimizer=True, swap_attention=True),
        case("a stage with no layer", "llama", "all-linear", pp=3, num_layer_list="0,2,0"),
        case("a stage with no adapter", "deepseek_v3", "shared_experts.up_proj", pp=2, dp=2, **OVERLAP),
        case("routed experts alone", "qwen3_moe", "up_proj", dp=2, ep=2, use_distributed_optimizer=True),
    ],
)
def test_gradients_are_those_of_peft(against_peft, family, targets, sizes):
    assert_matches(model_folder(family, tie_word_embeddings=True), episodes=FOREST, **lora(targets), **sizes)


@slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(v for v in case.values() if v != "-"))
def test_every_pair_of_layout_settings(against_peft, case):
    number = CASES.index(case)
    folder = model_folder(case["family"], num_hidden_layers=4, tie_word_embeddings=number % 2 == 0)
    assert_matches(folder, episodes=FOREST, **lora(lora_targets(case["family"], number)), **settings(case))


@slow
@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize("name", ["TP x PP", "EP, overlapped", "MLA, split experts x Ulysses"])
def test_fused_kernels_on_the_simulated_device(against_peft, kind, name):
    family, layout = LAYOUTS[name]
    kernels, worker = (TRANSFORMER_ENGINE, FlashInFp32) if kind == "cuda" else (ASCEND_FUSIONS, Counted)
    called = match_transformers(simulated_config(kind, family, **layout, **kernels, **lora()), worker)
    assert bool(called & {"TE grouped GEMM", "npu_grouped_matmul"}) == (family != "qwen2")


class Products(TorchDispatchMode):
    """The shape of every matrix product."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__.partition(".")[0] in ("mm", "addmm", "addmm_", "bmm"):
            self.shapes.add(tuple(result.shape[-2:]))
        return result


class Watched(Probe):
    def backward(self, *args):
        with Products() as self._products:
            return super().backward(*args)

    def weight_gradients(self):
        """The base's matrices that the last backward pass made a product in the shape of."""
        shapes = self._products.shapes
        matrices = [shard for shard in self.engines["actor"].shards if shard.tensor.ndim == 2]
        return {s.cut.names[0] for s in matrices if {s.tensor.shape, s.tensor.T.shape} & shapes}

    def state(self):
        """How many values have gradient buffers, master copies and moments, and the engines that exist."""
        engine = self.engines["actor"]
        (module,) = engine.replicas
        adams = {master.adam for master in engine.masters.values()}
        assert all(shard.tensor.grad is None for shard in engine.shards)
        return {
            "gradients": sum(b.grad_data.numel() for b in module.buffers + module.expert_parallel_buffers),
            "masters": sum(
                w.numel() for adam in adams for group in adam.param_groups for w in group["params"]
            ),
            "moments": sum(state["exp_avg"].numel() for adam in adams for state in adam.state.values()),
        }, list(self.engines)

    def masters(self):
        engine = self.engines["actor"]
        return {s.cut.names[0]: engine.masters[s.tensor].values.clone() for s in engine.adapter_shards}


def ask(actor, method, *args):
    return actor.group.call_all(method, *args)[0]


def wide_model():
    """No size is a count of the batch's tokens, so only a weight's gradient has a weight's shape."""
    return model_folder("qwen3_moe", hidden_size=136, head_dim=38, moe_intermediate_size=140, vocab_size=211)


def test_the_base_has_no_gradient_and_no_state_and_serves_as_the_reference():
    config = make_config(wide_model(), run={"bf16": True}, **lora())
    with ForkedCluster(TIMEOUT_S) as cluster:
        roles = start_roles(config, dict.fromkeys(config.roles, actor_source(config)), cluster, Watched)
        actor, at_first = roles["actor"], roles["actor"].infer(batch())
        actor.update(batch(), LOSS, lr=0.01)
        values = sum(factor.size for factor in ask(actor, "adapters", "actor").values())
        assert ask(actor, "state") == (dict.fromkeys(("gradients", "masters", "moments"), values), ["actor"])
        assert ask(actor, "weight_gradients") == set()
        assert np.array_equal(np.concatenate(roles["ref"].infer(batch())), np.concatenate(at_first))
        assert np.abs(np.concatenate(actor.infer(batch())) - np.concatenate(at_first)).max() > 0.01

        # Steps far below bf16's spacing add up in the master copy, and the weight follows it.
        name, lr = "model.layers.0.self_attn.o_proj.lora_A.weight", 1e-5
        before, moved = torch.from_numpy(ask(actor, "adapters", "actor")[name]), []
        is_coarse = before.abs() > 2**-5  # where bf16 values lie 2.4e-4 or more apart
        for _ in range(8):
            actor.update(batch(), LOSS, lr)
            moved.append((ask(actor, "masters")[name] - before)[is_coarse].abs().median())
        assert moved[-1] > 4 * lr > moved[0]
        after = torch.from_numpy(ask(actor, "adapters", "actor")[name])
        assert torch.equal(after, ask(actor, "masters")[name].bfloat16().float())


@slow
def test_full_training_does_make_those_products():
    with running_actor(make_config(wide_model()), Watched) as actor:
        actor.update(batch(), LOSS, lr=0.01)
        names = {name.split(".")[-2] for name in ask(actor, "weight_gradients")}
    assert names >= {"q_proj", "o_proj", "gate_proj", "down_proj", "lm_head"}


@slow
def test_the_first_adapters_follow_from_the_seed_alone():
    def drawn(seed, **sizes):
        config = make_config(
            model_folder("qwen3_moe"), run={"seed": seed}, **lora("linear_qkv,down_proj"), **sizes
        )
        with running_actor(config) as actor:
            return ask(actor, "adapters", "actor")

    alone, split, other = drawn(1), drawn(1, tp=2, sp=True, pp=2), drawn(2)
    assert alone.keys() == split.keys() and all(np.array_equal(alone[name], split[name]) for name in alone)
    for name, factor in alone.items():
        if ".lora_B." in name:
            assert not factor.any()
        else:
            assert 0.8 < np.abs(factor).max() * factor.shape[1] ** 0.5 <= 1
            assert not np.array_equal(factor, other[name])
    distinct = {factor.tobytes() for name, factor in alone.items() if ".lora_A." in name}
    assert len(distinct) == 2 * (1 + 4)  # in each layer, one for Q, K and V and one for each expert
