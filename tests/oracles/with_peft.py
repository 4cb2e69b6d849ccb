"""PEFT's own adapters on a transformers model. Nothing here reads the package's tables of LoRA targets."""

import re
from itertools import pairwise

import torch
from torch import nn

from mindspeed_rl_port.verify.reference import Reference

MEGATRON_NAMES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj", "gate_up_proj"],
    "linear_fc2": ["down_proj"],
    "in_proj": ["in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba"],
    "linear_q_proj": ["q_proj"],
    "linear_q_down_proj": ["q_a_proj"],
    "linear_q_up_proj": ["q_b_proj"],
    "linear_kv_down_proj": ["kv_a_proj_with_mqa"],
    "linear_kv_up_proj": ["kv_b_proj"],
}


class Expert(nn.Module):
    def __init__(self, gate_up, down):
        super().__init__()
        for name, weight in zip(
            ("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True
        ):
            setattr(self, name, nn.Linear(*weight.T.shape, bias=False))
            getattr(self, name).weight.data = weight.detach().clone()

    def forward(self, hidden):
        return self.down_proj(nn.functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class BiasedExpert(nn.Module):
    """gpt-oss's, with the activation that transformers gives it."""

    def __init__(self, stacked, number):
        super().__init__()
        self.activation = stacked._apply_gate
        for name in ("gate_up_proj", "down_proj"):
            weight, bias = (getattr(stacked, key)[number].detach() for key in (name, f"{name}_bias"))
            setattr(self, name, nn.Linear(*weight.shape))
            getattr(self, name).load_state_dict({"weight": weight.T, "bias": bias})

    def forward(self, hidden):
        return self.down_proj(self.activation(self.gate_up_proj(hidden)))


class SeparateExperts(nn.ModuleList):
    """transformers stacks a layer's experts, and PEFT cannot then give gate_proj and up_proj an A each."""

    def forward(self, hidden, chosen, weights):
        shares = hidden.new_zeros(len(hidden), len(self)).scatter(1, chosen, weights.to(hidden.dtype))
        return sum(expert(hidden) * shares[:, [number]] for number, expert in enumerate(self))


def trained_weights(model):
    """An A that modules share comes once, under the name of the first."""
    return {name.replace(".default", ""): w for name, w in model.named_parameters() if w.requires_grad}


def add_adapters(model, lora, values):
    """In place. `values` has a tensor for each trained weight."""
    from peft import LoraConfig, inject_adapter_in_model  # slow to import, and most tests need none

    for layer in model.model.layers:
        stacked = getattr(layer.mlp, "experts", None)
        if hasattr(stacked, "down_proj_bias"):
            layer.mlp.experts = SeparateExperts(BiasedExpert(stacked, n) for n in range(stacked.num_experts))
        elif stacked:
            layer.mlp.experts = SeparateExperts(map(Expert, stacked.gate_up_proj, stacked.down_proj))
    names = [part for target in lora.lora_target_modules for part in MEGATRON_NAMES.get(target, [target])]
    pattern = "|".join(r"\w*proj\w*" if name == "all-linear" else re.escape(name) for name in names)
    settings = LoraConfig(r=lora.lora_r, lora_alpha=lora.lora_alpha, target_modules=rf".*\.({pattern})")
    holder = nn.ModuleDict({"layers": model.model.layers})  # PEFT would rewrite an MoE model's targets
    model.requires_grad_(False)
    inject_adapter_in_model(settings, holder)
    for fused in MEGATRON_NAMES.keys() & set(lora.lora_target_modules):
        for module in list(holder.modules()):
            for first, second in pairwise(MEGATRON_NAMES[fused]):
                if hasattr(module, first) and hasattr(module, second):
                    # The weight alone, since functional_call does not restore a module that has two names.
                    shared = getattr(module, first).lora_A.default.weight
                    getattr(module, second).lora_A.default.weight = shared
    if hasattr(model, "score"):
        model.score.requires_grad_(True)
    assert trained_weights(model).keys() == values.keys()
    for name, weight in trained_weights(model).items():
        weight.data = torch.as_tensor(values[name]).clone()


class PeftReference(Reference):
    """For `compare`, in fp32."""

    def _add_adapters(self, source, lora):
        add_adapters(self.model, lora, super()._add_adapters(source, lora))
        self._factors = {}
        return trained_weights(self.model)
