import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mindspeed_rl_port import commands
from mindspeed_rl_port.commands import main as entry
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.errors import RunError, UserError
from tests.support.paths import ROOT

CONFIG = """
megatron_training: {model: qwen25_7b, load: no/model, data_path: no/data, global_batch_size: 10}
actor_config: {train_iters: 5, tensor_model_parallel_size: 2, pipeline_model_parallel_size: 3}
rl_config: {n_samples_per_prompt: 8, mini_batch_size: 4, epochs: 2, actor_resource: {num_npus: 12}}
"""


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "mine.yaml").write_text(CONFIG)
    return ["--config-dir", str(tmp_path), "--config-name", "mine"]


def test_check_explains_without_heavy_imports(arguments):
    script = (
        "import sys; from mindspeed_rl_port.commands.main import main; status = main();"
        "assert not {'torch', 'numpy', 'transformers', 'ray'} & set(sys.modules); sys.exit(status)"
    )
    command = [sys.executable, "-c", script, "check", *arguments]
    output = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    for text in (
        "mine.yaml",
        "12 ranks = DP 2 x TP 2 x PP 3 x CP 1",
        "10, 9, 9",
        "10 prompts x 8 = 80 samples",
        "4 prompts = 32 samples (the last of an epoch: 2 prompts)",
        "6 optimizer steps an iteration (2 epochs), 30 in 5 iterations",
    ):
        assert text in output


@pytest.mark.parametrize(
    ("override", "text"),
    [
        ("rl_config.max_packing_token_size=1535", "computed once for all 8"),
        ("rl_config.max_packing_token_size=1534", "holds 7 of 8 samples: a prompt is computed 2 times"),
        ("actor_config.micro_batch_size=1", "use_dynamic_bsz=true rl_config.max_packing_token_size=1535"),
        ("rl_config.share_prompt=false", "computed 8 times"),
        ("megatron_training.stage=dpo", "one optimizer step on 10 pairs"),
        ("megatron_training.stage=sft", "Rows that start alike"),
        ("rl_config.filter_groups_enable=true", "at most 1 round to find 10 prompts"),
    ],
)
def test_check_follows_the_settings(arguments, capsys, override, text):
    assert main(["check", override, *arguments]) == 0
    assert text in capsys.readouterr().out


@pytest.mark.parametrize("algorithm", ["grpo", "dapo", "ppo", "dpo", "sft"])
def test_a_script_refuses_a_mistake_from_any_folder(arguments, tmp_path, algorithm):
    other_stage = "sft" if algorithm == "dpo" else "dpo"
    overrides = [f"megatron_training.stage={other_stage}", "actor_config.tensor_model_parallel_size=5"]
    command = [sys.executable, ROOT / f"cli/train_{algorithm}.py", *arguments, *overrides]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert f"this script runs {algorithm}" in result.stdout
    assert "[ranks-fit-layout]" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("error", "status"), [(UserError("a"), 2), (RunError("b"), 1), (KeyboardInterrupt(), 130)]
)
def test_exit_status(arguments, monkeypatch, error, status):
    def run(action, config):
        raise error

    monkeypatch.setattr("mindspeed_rl_port.controller.run", run)
    assert main(["train", *arguments]) == status


def test_only_verify_runs_without_data(arguments, monkeypatch):
    monkeypatch.setattr(
        commands, "verify", SimpleNamespace(run=lambda config, tiny: int(tiny)), raising=False
    )
    arguments.append("megatron_training.data_path=null")
    assert [main([*command, *arguments]) for command in (["verify"], ["verify", "--tiny"], ["check"])] == [
        0,
        1,
        2,
    ]


def test_under_torchrun_rank_0_speaks_first(arguments, monkeypatch, capsys):
    def stopped_by_torchrun(seconds):
        raise SystemExit

    for name, value in {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "12", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(entry, "time", SimpleNamespace(sleep=stopped_by_torchrun))
    with pytest.raises(SystemExit):
        main(arguments, "grpo")
    assert capsys.readouterr() == ("", "")
    monkeypatch.setenv("RANK", "0")
    assert main(arguments, "grpo") == 2
    assert "[torchrun-launch]" in capsys.readouterr().err


def test_the_first_command_of_the_agents_page_is_valid_and_its_limits_are_shown(capsys):
    page = (ROOT / "docs" / "agents.md").read_text().replace("\\\n", "")
    *arguments, length = shlex.split(page.partition("msrl train ")[2].splitlines()[0])
    assert main(["check", *arguments, length]) == 0
    output = capsys.readouterr().out
    assert all(text in output for text in ("harbour.py:high_tide", "4,096 tokens of replies", "16 rounds"))
    assert main(["check", *arguments, "rl_config.max_packing_token_size=8192"]) != 0
    assert "or rl_config.max_total_response_length to 6145 or less" in capsys.readouterr().err


TEACHER = "teacher_config.load=large"
LORA = "megatron_training.lora_target_modules=q_proj,v_proj"


@pytest.mark.parametrize(
    ("overrides", "texts"),
    [
        ("rl_config.max_staleness=2", ["most 2 versions", "20 groups (160 samples)", "capped at 2", "turns"]),
        ("rl_config.max_staleness=1 rl_config.groups_in_flight=15", ["15 groups (120 samples)", "oldest 10"]),
        ("rl_config.importance_sampling_range=[0.5,5]", ["under 0.5 or over 5 becomes 0"]),
        ("rl_config.rollout_resource.num_npus=4", ["4 samplers of 1 device: 16 devices", "nothing overlaps"]),
        (
            "rl_config.rollout_resource.num_npus=4 rl_config.max_staleness=1 generate_config.backend=vllm "
            "generate_config.infer_tensor_parallel_size=2",
            ["2 samplers of 2 devices", "go on while the actor trains"],
        ),
        (LORA, ["rank 8, scaled by 2, on q_proj, v_proj", "no second model"]),
        (f"{LORA} rl_config.integrated_mode_config.ref_model_load_path=other", ["second model, from other"]),
        (TEACHER, ["large scores", "gains 1 x", "Rewards train the actor too"]),
        (f"{TEACHER} rl_config.rule_reward=false", ["Only the teacher trains"]),
        (
            f"{TEACHER} rl_config.rule_reward=false rl_config.init_kl_coef=0.1",
            ["teacher and the KL term train"],
        ),
        (
            f"{TEACHER} rl_config.rule_reward=false rl_config.overlong_buffer_enable=true "
            "rl_config.overlong_buffer=4",
            ["The length penalty trains the actor too"],
        ),
        (f"{TEACHER} rl_config.distill_coef=0", ["it trains nothing"]),
    ],
)
def test_check_explains_staleness_pools_lora_and_the_teacher(arguments, capsys, overrides, texts):
    assert main(["check", *arguments]) == 0
    plain = capsys.readouterr().out
    assert main(["check", *arguments, *overrides.split()]) == 0
    output = capsys.readouterr().out
    assert not [text for text in texts if text not in output or text in plain]
