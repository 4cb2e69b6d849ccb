"""Experts that transformers saved as one tensor for each layer."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mindspeed_rl_port.families import all_families
from mindspeed_rl_port.families.experts import Experts
from mindspeed_rl_port.weights.safetensors import WeightFiles
from tests.support.tiny import actor_source, make_config, model_folder

MOE_FAMILIES = [
    name for name, f in all_families().items() if issubclass(f, Experts) and not f.exports_stacked
]


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_any_slice_is_that_of_the_usual_files(tmp_path, family):
    model = AutoModelForCausalLM.from_pretrained(model_folder(family))
    model.save_pretrained(tmp_path, save_original_format=False, max_shard_size="20KB")
    assert ".experts.gate_up_proj" in (tmp_path / "model.safetensors.index.json").read_text()
    read = actor_source(make_config(tmp_path)).reader()
    for name, tensor in load_file(model_folder(family) / "model.safetensors").items():
        for index in [(), (slice(3, 9),), (slice(5, 1000),), (slice(None), slice(2, 6))]:
            if len(index) <= tensor.ndim:
                assert torch.equal(read(name, index), tensor[index]), (name, index)


def test_each_expert_takes_its_own_fp8_scales(tmp_path):
    weight, scales = torch.randn(3, 8, 6).to(torch.float8_e4m3fn), torch.rand(3, 4, 2)
    fused = "mlp.experts.gate_up_proj"
    save_file({fused: weight, f"{fused}_scale_inv": scales}, tmp_path / "model.safetensors")
    expected = (weight.float() * torch.kron(scales, torch.ones(1, 2, 3))).bfloat16()
    found = WeightFiles(tmp_path, (2, 3)).read("mlp.experts.1.up_proj.weight", (slice(1, 3),))
    assert torch.equal(found, expected[1, 5:7])
