"""Each accelerator preset, shrunk to a tiny model and few ranks, trains one iteration on the CPU."""

import math

import pytest

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands.train import train
from mindspeed_rl_port.config.architecture import hf_config_from_block
from mindspeed_rl_port.config.block import ModelBlock
from mindspeed_rl_port.config.files import PRESETS
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.sections import show
from mindspeed_rl_port.verify.shrink import save_random_model, tiny_architecture
from tests.recorded_run import QUESTIONS, STOPS, read_rows, write_rows
from tests.tiny import Probe
from tests.tiny_tokenizer import save_tiny_tokenizer

NAMES = sorted(path.stem for path in PRESETS.glob("*.yaml") if not path.stem.endswith("_cpu"))
IN_EVERY_RUN = ("grpo_qwen25_05b_H100",)
CHECKSUM = "tests.user_functions:checksum"


def shrunk(name, folder):
    """Each parallel size above 1 becomes 2. Only sizes, paths and the device change."""
    preset = load_config(name)
    actor, rl = preset.actor, preset.rl
    kinds = ("tensor_model", "pipeline_model", "context", "expert_model")
    sizes = {f"{kind}_parallel_size": min(getattr(actor, f"{kind}_parallel_size"), 2) for kind in kinds}
    ranks = math.prod(sizes.values())
    ranks *= 2 if ranks <= 2 and actor.data_parallel_size > 1 else 1

    fields = hf_config_from_block(actor) | {"num_hidden_layers": 3}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": 4 if actor.multi_latent_attention else 2}
    few = {"num_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    fields = tiny_architecture(fields | {key: few[key] for key in few.keys() & fields.keys()}, actor)
    save_random_model(fields | {"eos_token_id": STOPS}, folder / "model")
    save_tiny_tokenizer(folder / "model")

    row = {"chosen": "yes", "rejected": "no!"} if preset.algorithm == "dpo" else {"answer": "1"}
    run = {
        **dict.fromkeys(("model", *actor.model_fields_set & ModelBlock.model_fields.keys())),
        **sizes,
        "num_layer_list": actor.num_layer_list and "1,2",
        "noop_layers": "1" if actor.noop_layers else None,
        "device": "cpu",
        "load": folder / "model",
        "save": folder / "run",
        "data_path": write_rows(folder / "rows.jsonl", [{"question": text, **row} for text in QUESTIONS]),
        "valid_data_path": actor.valid_data_path and folder / "rows.jsonl",
        "global_batch_size": 2,
        "train_iters": 1,
    }
    overrides = {f"megatron_training.{key}": value for key, value in run.items()}
    overrides["rl_config.actor_resource.num_npus"] = ranks
    if preset.on_policy:
        # A random model solves nothing, so a second verifier makes its rewards differ.
        overrides |= {
            "rl_config.verifier_function": [*rl.verifier_function, CHECKSUM],
            "rl_config.filter_groups_metric": CHECKSUM,
            "rl_config.verifier_parallel": 1,
            "rl_config.n_samples_per_prompt": 4,
            "rl_config.mini_batch_size": 1 if rl.mini_batch_size < actor.global_batch_size else None,
            "rl_config.overlong_buffer": rl.overlong_buffer and 2,
            "generate_config.sampling_config.max_tokens": 8,
        }
    return load_config(name, overrides=[f"{key}={show(value)}" for key, value in overrides.items()])


@pytest.mark.parametrize(
    "name", [name if name in IN_EVERY_RUN else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_a_shrunk_preset_trains(name, tmp_path, capsys):
    config = shrunk(name, tmp_path)
    assert config.actor.num_ranks <= 8
    with ForkedCluster(timeout_s=600) as cluster:
        train(config, cluster, Probe)
    last = read_rows(tmp_path / "run" / "metrics.jsonl")[-1]
    assert last["iteration"] == 1
    assert 0 < last["actor/grad_norm"] < math.inf
    assert (tmp_path / "run" / "hf" / "model.safetensors").exists()
    assert "Memory: fits" in "".join(capsys.readouterr())
