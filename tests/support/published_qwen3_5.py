"""Tiny Qwen3.5 folders in the published form, with a vision tower and a multi-token-prediction layer."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from simulator.tiny_tokenizer import save_tiny_tokenizer
from tests.support.recorded_run import policy_folder

VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_heads": 2,
    "patch_size": 2,
    "temporal_patch_size": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
}
IMAGE_TOKEN = 100
FP32 = (".A_log", ".linear_attn.norm.weight")  # in Qwen3.5's files. Qwen3.6's have none
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json")


def whole_model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )


def tensors_in(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}


def published_folder(folder, model_type, dtype=torch.float32, fp32=FP32, tied=False, stacked=True):
    """Its text model is `policy_folder`'s. transformers gives every name but those under `mtp.`."""
    text = policy_folder(family=f"{model_type}_text", tie_word_embeddings=tied)
    language = transformers.AutoModelForCausalLM.from_pretrained(text)
    fields = language.config.to_dict()
    fields["rope_parameters"] |= {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
    fields |= {"attn_output_gate": True, "mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}
    ids = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": 98, "vision_end_token_id": 99}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=fields, vision_config=VISION, tie_word_embeddings=tied, **ids
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(language.model.state_dict())
    model.lm_head.load_state_dict(language.lm_head.state_dict())
    model.save_pretrained(folder, save_original_format=not stacked)

    extra = {"mtp.fc.weight": (32, 64), "mtp.layers.0.mlp.experts.gate_up_proj": (2, 4, 32)}
    tensors = tensors_in(folder) | {name: torch.randn(shape) for name, shape in extra.items()}
    tensors = {name: tensor if name.endswith(fp32) else tensor.to(dtype) for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    fields = json.loads((folder / "config.json").read_text())
    fields["dtype"] = fields["text_config"]["dtype"] = str(dtype).removeprefix("torch.")
    if model_type == "qwen3_5_moe":  # no layer is dense
        del fields["text_config"]["intermediate_size"]
    (folder / "config.json").write_text(json.dumps(fields))
    (folder / "generation_config.json").unlink()  # the stop tokens stand in text_config alone
    for name in PROCESSOR_FILES:
        (folder / name).write_text(json.dumps({"patch_size": 2, "file": name}))
    save_tiny_tokenizer(folder)
    return folder
