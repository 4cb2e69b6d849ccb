"""Writes per-rank checkpoints from the state dicts of megatron-core's own model, as Megatron-LM does."""

import argparse
import re
from pathlib import Path

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.enums import ModelType

from tests.support.tiny import Probe, make_config, running_actor

OURS = {"router.selection_bias": "router.expert_bias"}  # the one tensor that is not Megatron's own


def grouped(state):
    """GroupedMLP views weight1 as [experts, hidden, -1], weight2 as [experts, -1, hidden]."""
    stacks = {}
    for name in list(state):
        if match := re.fullmatch(r"(.+\.experts)\.local_experts\.\d+\.linear_fc(\d)\.weight", name):
            stacks.setdefault(f"{match[1]}.weight{match[2]}", []).append(state.pop(name).T)
    for name, matrices in stacks.items():
        rows, columns = matrices[0].shape
        state[name] = torch.stack(matrices).reshape((rows, -1) if name.endswith("1") else (-1, columns))
    return state


def mindspeed_latent_attention(state):
    """MindSpeed-LLM fuses the two down-projections, and its older releases have other names."""
    for name in [name for name in state if name.endswith("linear_q_down_proj.weight")]:
        pair = state.pop(name), state.pop(name.replace("q_down", "kv_down"))
        state[name.replace("q_down_proj", "qkv")] = torch.cat(pair)
    return {n.replace("_up_proj", "b").replace("kv_layernorm", "k_layernorm"): t for n, t in state.items()}


def after_a_noop_layer(state):
    return {re.sub(r"(?<=layers\.)\d+", lambda m: str(int(m[0]) + 1), name): t for name, t in state.items()}


class Writer(Probe):
    def write(self, folder, edits, args):
        role, chunks = self.engines["actor"].role, self.engines["actor"].chunks
        tp, ep = (
            parallel_state.get_tensor_model_parallel_rank(),
            parallel_state.get_expert_model_parallel_rank(),
        )
        name = f"mp_rank_{tp:02d}"
        if role.layout.pipeline_model_parallel_size > 1:
            name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
        if role.layout.expert_model_parallel_size > 1:
            name += (
                f"_{ep // role.layout.tensor_model_parallel_size if role.layout.moe_tp_extend_ep else ep:03d}"
            )
        content = {
            "args": argparse.Namespace(model_type=ModelType.encoder_or_decoder, dtype=torch.float32, **args),
            "rng_state": [{"np_rng_state": np.random.get_state(), "torch_rng_state": torch.get_rng_state()}],
        }
        for number, chunk in enumerate(chunks):
            state = chunk.state_dict_for_save_checkpoint()
            for ours, theirs in OURS.items():
                for key in [key for key in state if key.endswith(ours)]:
                    state[key.replace(ours, theirs)] = state.pop(key)
            for edit in edits:
                state = edit(state)
            content[f"model{number}" if len(chunks) > 1 else "model"] = state
        (folder / name).mkdir(parents=True, exist_ok=True)
        torch.save(content, folder / name / "model_optim_rng.pt")


def write_per_rank(model, folder: Path, edits=(), args=None, iteration=7, **layout):
    with running_actor(make_config(model, "sft", **layout), Writer) as actor:
        actor.group.call_all("write", folder / f"iter_{iteration:07d}", edits, args or {})
    (folder / "latest_checkpointed_iteration.txt").write_text(f"{iteration}\n")
    return folder
