"""A run resumes although the world around it has moved on, and stores no secret."""

import json
import shutil
import sys
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.errors import UserError
from tests.support.mock_hub import RankWithItsOwnCache, mock_hub, use_cache
from tests.support.paths import FIXTURES
from tests.support.recorded_run import policy_folder, read_rows
from tests.support.resumable import ROWS, differing, resumable_config, run, run_until

DATED = "{{ strftime_now('%d %b') }}: {% for message in messages %}{{ message.content }}{% endfor %}"
REWARD = "def score(response, label, row):\n    return len(response)\n"
EDITS_ITSELF = """
def score(response, label, row):
    if "EDITED = 1\\n" not in open(__file__).read():
        open(__file__, "a").write("EDITED = 1\\n")
    return len(response)
"""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_run_from_before_rows_were_dropped_keeps_its_data_order(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format_1_copies", tmp_path / "copy"))
    shutil.copytree(FIXTURES / "format_1/model", "model")
    run_until(load_config("sft", "."), 2)  # so that today's checkpoint must pass that on
    run(load_config("sft", "."))
    found, expected = (read_rows(Path(name)) for name in ("sft/metrics.jsonl", "unbroken_metrics.jsonl"))
    for name in ("actor/loss", "eval/loss"):
        assert [row.get(name, 0) for row in found] == pytest.approx(
            [row.get(name, 0) for row in expected], rel=1e-4
        )


def test_a_reward_that_is_edited_while_the_workers_start_counts_as_changed(tmp_path):
    reward = tmp_path / "reward.py"
    reward.write_text(EDITS_ITSELF)
    config = resumable_config(tmp_path, "ray_grpo", rl={"verifier_function": [f"{reward}:score"]})
    run_until(config, 1)
    with pytest.raises(UserError, match=r"the code of .*reward.py:score changed"):
        run(config)


def test_a_run_keeps_its_commits_when_main_moves(tmp_path, monkeypatch):
    def config(name, model="lab/model", **keys):
        keys |= {"data_path": "lab/pairs:train", "ref_model": model}
        return resumable_config(tmp_path / name, "dpo", keys, model=model)

    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        first = hub.push("lab/model", policy_folder())
        hub.push("lab/pairs", {"train.jsonl": lines(ROWS)})
        run(config("whole"), RankWithItsOwnCache)
        assert hub.asked("revision").count(("main", "")) == 2
        run(config("broken", exit_duration_in_mins=1e-6), RankWithItsOwnCache)
        second = hub.push("lab/model", policy_folder(seed=1))
        hub.push("lab/pairs", {"train.jsonl": lines(ROWS[:5])})
        use_cache(tmp_path / "another node", monkeypatch)
        hub.requests.clear()
        run(config("broken"), RankWithItsOwnCache)
        assert differing(tmp_path / "whole/run", tmp_path / "broken/run") == []
        assert "main" not in {revision for _, revision, _ in hub.requests}

        saved = load_config("config", tmp_path / "broken/run")
        assert saved.actor.load == saved.roles["ref"].load == f"lab/model@{first}"
        run(saved, worker=None)
        with pytest.raises(UserError, match="the actor's model changed"):
            run(config("broken", f"lab/model@{second}"), worker=None)
        run(config("broken", resume="never", train_iters=0, eval_iters=0), RankWithItsOwnCache)
        assert load_config("config", tmp_path / "broken/run").actor.load == f"lab/model@{second}"


def test_a_template_that_prints_the_date_keeps_the_first_days(tmp_path, monkeypatch):
    class Tomorrow(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=1)

    model = shutil.copytree(policy_folder(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(DATED)
    keys = {"prompt_type": None, "train_iters": 2, "eval_iters": 0}
    config = resumable_config(tmp_path, "ray_grpo", keys, model=model)
    run_until(config, 1)
    for module in ("transformers.utils.chat_template_utils", "mindspeed_rl_port.data.example_builder"):
        monkeypatch.setattr(f"{module}.datetime", Tomorrow, raising=False)
    run(config)
    rollouts = [read_rows(file) for file in sorted((tmp_path / "run/rollouts").iterdir())]
    [day] = {row["prompt"].partition(":")[0] for rows in rollouts for row in rows}
    assert len(rollouts) == 2 and day != Tomorrow.now().strftime("%d %b")
    assert (tmp_path / "run/hf/chat_template.jinja").read_text() == DATED


def test_a_reward_file_may_move_but_not_change(tmp_path):
    def config(*functions):
        rl = {"verifier_function": [f"{tmp_path}/{function}" for function in functions]}
        return resumable_config(tmp_path, "ray_grpo", {"train_iters": 0, "eval_iters": 0}, rl)

    other = REWARD.replace("len", "-len")
    for name, code in {"a.py": REWARD, "b.py": other, "moved, a.py": REWARD, "c.py": other}.items():
        (tmp_path / name).write_text(code + "again = score\n")
    run(config("a.py:score", "b.py:score"))
    run(config("moved, a.py:score", "c.py:score"), worker=None)
    for changed in (("c.py:score", "moved, a.py:score"), ("moved, a.py:again", "b.py:score")):
        with pytest.raises(UserError, match=r"rl_config\.verifier_function: "):
            run(config(*changed), worker=None)


def test_nothing_that_a_run_writes_holds_a_variables_value(tmp_path, monkeypatch):
    secret, sent = "hf_s3cr3tT0ken", []
    monkeypatch.setenv("TOKEN", secret)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(policy_folder(), f"{secret}/model")
    Path(secret, "reward.py").write_text(REWARD)
    Path(secret, "rows.jsonl").write_text(lines(ROWS))
    tracker = SimpleNamespace(log=lambda metrics, **_: sent.append(metrics), finish=lambda **_: None)
    wandb = SimpleNamespace(init=lambda config, **_: sent.append(config) or tracker, Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    Path("job.yaml").write_text(resumable_config(tmp_path, "ray_grpo", {"train_iters": 2}).to_yaml())
    overrides = [
        "megatron_training.load=${oc.env:TOKEN}/model",
        "megatron_training.tokenizer_name_or_path=null",
        "megatron_training.data_path=${rl_config.wandb_project}/rows.jsonl",
        "rl_config.wandb_project=${oc.env:TOKEN}",
        "rl_config.verifier_function=${oc.env:TOKEN}/reward.py:score",
        "rl_config.filter_groups_metric=null",
        "rl_config.use_wandb=true",
        "rl_config.use_tensorboard=true",
    ]
    run_until(load_config("job", ".", overrides), 1)
    # The run folder as `load` stands for the first weights, which only the checkpoint names.
    run(load_config("config", "run", ["megatron_training.load=run"]))
    written = [file for file in Path("run").rglob("*") if file.is_file()]
    assert {"report.html", "trainer.json", "model.safetensors"} < {file.name for file in written}
    assert [file for file in written if secret.encode() in file.read_bytes()] == []
    assert "${oc.env:TOKEN}" in str(sent[0]) and secret not in str(sent)
