"""ReTool as MindSpeed-RL's users have it, and as our preset does, against a mock sandbox."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.commands import preprocess
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.service_tools import CODE_SCHEMA
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.loops.launch import train
from simulator.services import run_code, serving
from tests.support.chat_models import real_template, tokenizer_for
from tests.support.recorded_run import read_rows, write_rows
from tests.support.tiny import TIMEOUT_S, model_folder
from tests.support.tool_files import sandbox_entry, write_tools

NAME, TOOL_FILE = "dapo_qwen25_7b_A2_multi_turn", "configs/tools/retool_config.yaml"
CALL = '<tool_call>\n{"name": "code_interpreter", "arguments": {"code": "6 * 7"}}\n</tool_call>'
BOX = "\\boxed{42}"
ROWS = [
    {"prompt": [{"role": "user", "content": question}], "reward_model": {"ground_truth": answer}}
    for question, answer in (("Six sevens?", "42"), ("Six eights?", "48"))
]
THEIRS = f"""
megatron_training: {{stage: ray_dapo, model: qwen25_7b, use_flash_attn: true,
  tokenizer_type: PretrainedFromHF, global_batch_size: 32, train_iters: 1000,
  data_path: ./data, dataset_additional_keys: [labels], split: "100,0,0", seq_length: 2048, no_shuffle: true}}
actor_config: {{load: ./weights, save: ./ckpt, micro_batch_size: 1, tensor_model_parallel_size: 4, lr: 1e-6}}
rl_config: {{verifier_function: [retool_reward], max_prompt_length: 2048, actor_resource: {{num_npus: 8}},
  multi_turn_enable: true, async_engine: true, tool_config_path: ./{TOOL_FILE}, tool_parser_format: hermes,
  max_tool_calls: 1, max_parallel_calls: 1, max_total_response_length: 2048, max_tool_response_length: 256,
  tool_response_truncate_side: middle, n_samples_per_prompt: 8}}
generate_config: {{max_model_len: 4096, sampling_config: {{max_tokens: 2048, detokenize: false}}}}
"""


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(run_code) as mock:
        monkeypatch.setenv("SANDBOX_URL", f"{mock.url}/run_code")
        yield mock


def write_their_files(url, **settings):
    write_tools(sandbox_entry(url, **settings) | {"tool_schema": CODE_SCHEMA}, file=TOOL_FILE)
    Path(f"configs/{NAME}.yaml").write_text(THEIRS)


def save_calling_model():
    """It chooses among three tokens: a whole call, a whole box, and the end of its turn."""
    tokenizer = tokenizer_for(real_template("qwen2_5"), eos_token="<|im_end|>")
    tokenizer.add_tokens([CALL, BOX])
    sizes = {"vocab_size": 640, "max_position_embeddings": 4096, "tie_word_embeddings": False}
    shutil.copytree(model_folder("qwen2", eos_token_id=tokenizer.eos_token_id, **sizes), "tiny")
    tokenizer.save_pretrained("tiny")
    tensors = load_file("tiny/model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 100
    tensors["model.norm.weight"][0] = 1
    tensors["lm_head.weight"][:, 0] = 0
    tensors["lm_head.weight"][tokenizer.convert_tokens_to_ids([CALL, BOX, "<|im_end|>"]), 0] = 5
    save_file(tensors, "tiny/model.safetensors", {"format": "pt"})
    return tokenizer


def train_shrunk(data, *others):
    block = ("model", *load_config(NAME).actor.block.model_fields_set)
    run = "device=cpu bf16=false tokenizer_name_or_path=tiny global_batch_size=2 train_iters=1"
    actor = "model=null load=tiny save=run tensor_model_parallel_size=2"
    rl = "actor_resource.num_npus=2 n_samples_per_prompt=8 mini_batch_size=2 verifier_parallel=1"
    overrides = [
        *(f"megatron_training.{key}=null" for key in block),
        *(f"megatron_training.{setting}" for setting in (*run.split(), f"data_path={data}")),
        *(f"actor_config.{setting}" for setting in actor.split()),
        *(f"rl_config.{setting}" for setting in rl.split()),
        "rl_config.log_rollouts=all",
        "generate_config.dtype=float32",
        "generate_config.sampling_config.max_tokens=16",
    ]
    with ForkedCluster(TIMEOUT_S) as cluster:
        train(load_config(NAME, overrides=[*overrides, *others]), cluster)


def assert_calls_were_made_and_trained(tokenizer, sandbox):
    episodes = read_rows(Path("run/rollouts/iter_0000001.jsonl"))
    with_calls = [episode for episode in episodes if len(episode["turns"]) == 2]
    assert [request["code"] for request in sandbox.requests] == ["print(6 * 7)"] * len(with_calls)
    assert 0 < len(with_calls) < len(episodes) == 16
    for first, second in (episode["turns"] for episode in with_calls):
        asked = len(first["prompt_ids"])
        assert second["prompt_ids"][:asked] == first["prompt_ids"]
        added = tokenizer.decode(second["prompt_ids"][asked:])
        assert f"{CALL}<|im_end|>\n<|im_start|>user\n<tool_response>\n42\n\n</tool_response>" in added
        assert added.endswith("</tool_response><|im_end|>\n<|im_start|>assistant\n")
    for episode in episodes:
        assert tokenizer.decode(episode["prompt_ids"]).count(json.dumps(CODE_SCHEMA)) == 1
        assert episode["reward"] in (1, pytest.approx(-1 + 0.1 * (episode in with_calls)))
    assert {round(episode["reward"], 1) for episode in episodes} == {1, -0.9, -1}
    metrics = read_rows(Path("run/metrics.jsonl"))[-1]
    assert metrics["tool_call_num/mean"] == len(with_calls) / 16
    assert metrics["actor/grad_norm"] > 0 and metrics["rollout/logprob_error"] < 1.001


def preprocess_rows():
    write_rows(Path("raw.jsonl"), ROWS)
    settings = "input=raw.jsonl tokenizer_name_or_path=tiny output_prefix=data prompt_type=qwen_retool"
    assert preprocess.main(["math_17k", *settings.split()]) == 0


def test_mindspeed_rls_files_train_on_preprocessed_data(sandbox):
    write_their_files(sandbox.url)
    tokenizer = save_calling_model()
    preprocess_rows()
    train_shrunk("./data")
    assert_calls_were_made_and_trained(tokenizer, sandbox)
    write_their_files(sandbox.url, default_timeout=5)
    with pytest.raises(UserError, match="the tool file"):
        train_shrunk("./data", "megatron_training.train_iters=2")


def test_our_preset_trains_on_raw_rows(sandbox):
    tokenizer = save_calling_model()
    train_shrunk(write_rows(Path("raw.jsonl"), ROWS))
    assert_calls_were_made_and_trained(tokenizer, sandbox)


def test_check_reads_the_tool_file(sandbox, capsys):
    def check():
        return main(["check", "--config-name", NAME]), "".join(capsys.readouterr())

    write_their_files(sandbox.url)
    status, said = check()
    assert status == 0 and "code_interpreter, 128 calls at once" in said and "An outage" in said, said
    write_their_files(sandbox.url, rate_limit="many")
    status, said = check()
    assert status == 2 and "tools.0.config: at rate_limit" in said
    Path(TOOL_FILE).unlink()
    assert f"there is no ./{TOOL_FILE}" in check()[1]
