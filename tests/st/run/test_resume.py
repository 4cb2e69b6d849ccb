import json
import shutil
import signal

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.storage.checkpoints import best_checkpoint, find_checkpoint, list_checkpoints
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.weights.torch_dist import ShardedFiles
from tests.support.faulty_workers import NeverSteps
from tests.support.recorded_run import policy_folder, read_rows, write_rows
from tests.support.resumable import differing, iterations, outcome, resumable_config, run, run_until, weights
from tests.support.tiny import model_folder

slow = pytest.mark.slow
SHARDED = {"use_distributed_optimizer": True}
OVERLAPPED = {**SHARDED, "overlap_grad_reduce": True, "overlap_param_gather": True, "ddp_bucket_size": 3000}
VIRTUAL = {"pp": 2, "num_layers_per_virtual_pipeline_stage": 1}


@pytest.mark.parametrize(
    ("stage", "layout"),
    [
        ("ray_grpo", {}),
        ("ray_dapo", {}),
        ("ray_ppo", {}),
        ("dpo", {}),
        pytest.param("sft", {"tp": 2, "hidden_dropout": 0.1}, marks=slow),
        pytest.param("sft", {"bf16": True}, marks=slow),
        pytest.param("ray_grpo", {"dp": 2, "bf16": True, **OVERLAPPED}, marks=slow),
        pytest.param("ray_ppo", {"tp": 2, "sp": True, "pp": 2}, marks=slow),
    ],
)
def test_a_run_stopped_at_every_iteration_ends_bit_identical(tmp_path, capsys, stage, layout):
    run(resumable_config(tmp_path / "whole", stage, **layout))
    config = resumable_config(tmp_path / "broken", stage, **layout)
    run_until(config, 1)
    run_until(config, 2, signal.SIGINT)
    run(config)
    assert differing(tmp_path / "whole/run", tmp_path / "broken/run") == []
    assert (
        f"after iteration 2, from {tmp_path}/broken/run/checkpoints/iter_0000002" in capsys.readouterr().out
    )
    rows = outcome(tmp_path / "broken/run")["metrics"]
    assert [row["iteration"] for row in rows] == [0, 1, 2, 3]
    assert rows[3]["actor/grad_norm"] > 0
    if stage == "ray_dapo":
        assert max(row["train/num_gen_batches"] for row in rows[1:3]) > 1
    elif stage.startswith("ray_"):
        assert rows[3]["actor/kl_coef"] != rows[2]["actor/kl_coef"]


@pytest.mark.parametrize("in_the_model", [pytest.param(True, marks=slow), False])
def test_load_may_equal_save_with_finetune_and_no_load_optim(tmp_path, in_the_model):
    run(resumable_config(tmp_path / "whole", "dpo"))
    save = tmp_path / "broken/run"
    keys = {"finetune": True, "no_load_optim": True, "no_load_rng": True}
    if in_the_model:
        shutil.copytree(policy_folder(), save)
    run_until(resumable_config(save.parent, "dpo", keys, model=save if in_the_model else None), 2)
    run(resumable_config(save.parent, "dpo", keys, model=save))
    assert differing(tmp_path / "whole/run", save) == []


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        ({"family": "qwen2", "tie_word_embeddings": True}, {"tp": 2, "sp": True}, {"dp": 3, **SHARDED}),
        ({"family": "qwen3_moe"}, {"dp": 2, "ep": 2, **SHARDED}, {"pp": 2}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ({"tie_word_embeddings": True}, {"pp": 2, "dp": 2, **OVERLAPPED}, {"tp": 2, "cp": 2}),
                ({"num_hidden_layers": 4, "tie_word_embeddings": True}, {**VIRTUAL, "cp": 2, **SHARDED}, {}),
                ({"num_hidden_layers": 4}, {"tp": 2, "dp": 3, **SHARDED}, {**VIRTUAL, "dp": 2, **OVERLAPPED}),
                (
                    {"family": "qwen3_moe"},
                    {"tp": 2, "sp": True, "moe_tp_extend_ep": True},
                    {"dp": 2, **SHARDED},
                ),
                ({"family": "deepseek_v3"}, {"tp": 2, "sp": True, "dp": 2, "ep": 2, **SHARDED}, {"pp": 2}),
                ({"family": "deepseek_v3"}, {}, {"tp": 2, "sp": True, "cp": 2, "ep": 2, **SHARDED}),
            ]
        ),
    ],
)
def test_the_next_update_is_the_same_under_another_layout(tmp_path, model, first, second):
    settings = {"model": policy_folder(**model), "run": {"save_interval": 1, "eval_iters": 0}}
    whole, moved = tmp_path / "whole/run", tmp_path / "moved/run"
    run(resumable_config(whole.parent, **settings, **first))
    shutil.copytree(whole / "checkpoints/iter_0000002", moved / "checkpoints/iter_0000002")
    before = weights(moved)
    run(resumable_config(moved.parent, **settings, **second))
    expected, found = weights(whole), weights(moved)
    for name in before:
        assert (found[name] - expected[name]).norm() <= 1e-4 * (expected[name] - before[name]).norm(), name
    assert not torch.equal(found["model.norm.weight"], before["model.norm.weight"])


@slow
@pytest.mark.parametrize(
    ("first", "second"), [({"tp": 2}, {"dp": 3, **SHARDED}), ({"dp": 2, **SHARDED}, {"pp": 2})]
)
def test_bf16_masters_and_moments_pass_through_another_layout_unchanged(tmp_path, first, second):
    """bf16 rounding hides a wrong update, so the second layout loads and saves without one."""

    def stored(iteration):
        files = ShardedFiles(tmp_path / f"run/checkpoints/iter_{iteration:07}/actor")
        prefixes = ("", "optimizer.exp_avg.", "optimizer.exp_avg_sq.")
        return {prefix + name: files.read(prefix + name, ()) for name in files.shapes for prefix in prefixes}

    run_until(resumable_config(tmp_path, bf16=True, **first), 2)
    before = stored(2)
    run(resumable_config(tmp_path, bf16=True, **second), NeverSteps)
    after = stored(3)
    assert [name for name in before if not torch.equal(before[name], after[name])] == []
    assert not torch.equal(after["model.norm.weight"], after["model.norm.weight"].bfloat16().float())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    run(resumable_config(folder, run={"save_interval": 1, "keep_checkpoints": 3}))
    return folder / "run"


@pytest.fixture
def save(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_says_so_and_starts_no_worker(save, finished, capsys):
    shutil.rmtree(save / "hf")  # as if killed after the last checkpoint
    run(resumable_config(save.parent, tp=2), worker=None)
    assert "already finished, at iteration 3" in capsys.readouterr().out
    assert differing(save, finished) == []


def test_a_longer_run_goes_on_and_replaces_only_its_own_files(save, finished):
    (save / "hf/README.md").write_text("mine")
    (save / "checkpoints/iter_0000001/notes.txt").write_text("mine")
    run(resumable_config(save.parent, run={"train_iters": 4, "keep_checkpoints": 1}))
    assert [row["iteration"] for row in read_rows(save / "metrics.jsonl")] == [0, 1, 2, 3, 4]
    assert (save / "hf/README.md").read_text() == "mine"
    assert iterations(save) == [1, 4]
    assert "hf model.norm.weight" in differing(save, finished)


def test_changes_are_listed_and_refused_unless_allowed(save, capsys):
    def changed(**keys):
        keys |= {"lr": 0.5, "train_iters": 4, "split": "5,0,1"}
        return resumable_config(save.parent, run=keys, model=policy_folder(seed=1))

    before = contents(save)
    listed = r"\n +actor_config.lr: 0.02 -> 0.5\n +the training data changed\n +the actor's model changed\n"
    with pytest.raises(UserError, match=listed):
        run(changed())
    with pytest.raises(UserError, match="has other tensors"):
        run(
            resumable_config(
                save.parent, run={"resume": "allow_changes"}, model=policy_folder(family="llama")
            )
        )
    assert contents(save) == before
    run(changed(resume="allow_changes"))
    assert "actor_config.lr: 0.02 -> 0.5" in capsys.readouterr().out
    assert find_checkpoint(save).state["trainer"]["position"] == 16
    run(changed(), worker=None)  # the changes are now the run's own


@slow
def test_changed_reward_code_is_refused_but_not_a_new_comment(tmp_path):
    code = tmp_path / "reward.py"
    config = resumable_config(
        tmp_path, "ray_grpo", {"train_iters": 1}, {"verifier_function": [f"{code}:score"]}
    )
    code.write_text("def score(response, label, row):\n    return len(response)\n")
    run(config)
    code.write_text("# Longer is better.\ndef score(response, label, row): return len(response)\n")
    run(config, worker=None)
    code.write_text("def score(response, label, row):\n    return -len(response)\n")
    with pytest.raises(UserError, match=r"the code of .*reward\.py:score changed"):
        run(config)


@pytest.mark.parametrize(("load", "last"), [("", 3), ("checkpoints/iter_0000002", 2)])
def test_load_takes_the_weights_of_a_run_or_a_checkpoint(finished, tmp_path, load, last):
    run(resumable_config(tmp_path, run={"train_iters": 0}, model=finished / load))
    expected = weights(finished / f"checkpoints/iter_{last:07}")
    assert all(torch.equal(tensor, expected[name]) for name, tensor in weights(tmp_path / "run").items())


def test_without_finetune_a_checkpoint_is_continued_in_a_new_folder(finished, tmp_path):
    second = finished / "checkpoints/iter_0000002"
    run(resumable_config(tmp_path / "exact", run={"finetune": False}, model=second))
    assert differing(finished, tmp_path / "exact/run") == ["metrics"]
    assert outcome(tmp_path / "exact/run")["metrics"] == outcome(finished)["metrics"][3:]
    run(resumable_config(tmp_path / "fresh", run={"finetune": False, "no_load_optim": True}, model=second))
    assert find_checkpoint(tmp_path / "fresh/run").state["optimizer_steps"] == {"actor": 1}
    with pytest.raises(UserError, match="finetune to true"):
        run(resumable_config(tmp_path / "other", run={"finetune": False, "seed": 1}, model=second))
    with pytest.raises(UserError, match="at iteration 3 already"):
        run(resumable_config(tmp_path / "late", run={"finetune": False}, model=finished))


@pytest.mark.parametrize(
    ("load", "resume"), [("checkpoints/iter_0000001", "auto"), ("hf", "auto"), ("", "never")]
)
def test_a_run_cannot_load_what_it_would_remove(save, load, resume):
    with pytest.raises(UserError, match="would move aside or replace"):
        run(resumable_config(save.parent, run={"resume": resume}, model=save / load))
    assert iterations(save) == [1, 2, 3]


def test_no_save_optim_warns_and_still_resumes(tmp_path, capsys):
    config = resumable_config(tmp_path, run={"no_save_optim": True, "bf16": True})
    run_until(config, 2)
    assert "resuming will not be exact" in capsys.readouterr().out
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.bfloat16}
    run(config)
    assert json.loads((tmp_path / "run/hf/config.json").read_text())["dtype"] == "bfloat16"
    assert find_checkpoint(tmp_path / "run").state["optimizer_steps"] == {"actor": 1}


def test_the_clock_saves_and_a_deadline_stops_the_run(tmp_path, capsys):
    quiet = {"eval_iters": 0, "keep_checkpoints": 9}
    run(resumable_config(tmp_path, run={**quiet, "exit_duration_in_mins": 1e-6}))
    assert "Stopped ahead of exit_duration_in_mins" in capsys.readouterr().out
    assert (iterations(tmp_path / "run"), (tmp_path / "run/hf").exists()) == ([1], False)
    run(resumable_config(tmp_path, run={**quiet, "save_interval_minutes": 1e-9}))
    assert iterations(tmp_path / "run") == [1, 2, 3]


def test_a_run_saves_after_the_checkpoint_that_it_loaded_is_pruned(save, tmp_path, monkeypatch, capsys):
    loaded = save / "checkpoints/iter_0000001"
    monkeypatch.setattr(Monitor, "log", lambda *_: shutil.rmtree(loaded, ignore_errors=True))
    run(resumable_config(tmp_path / "next", run={"train_iters": 1}, model=loaded))
    assert "their own run may prune them" in capsys.readouterr().out
    assert (tmp_path / "next/run/hf/generation_config.json").exists()


@pytest.mark.parametrize("own", [None, {"eos_token_id": 0, "top_k": 7, "do_sample": True}])
def test_the_export_stops_at_the_templates_eos(tmp_path, own):
    model = shutil.copytree(model_folder("qwen3", eos_token_id=0), tmp_path / "model")
    AutoTokenizer.from_pretrained(model, eos_token="<|endoftext|>").save_pretrained(model)
    (model / "generation_config.json").unlink()
    if own:
        (model / "generation_config.json").write_text(json.dumps(own))
    run(resumable_config(tmp_path, run={"prompt_type": "qwen", "train_iters": 0}, model=model))
    exported = GenerationConfig.from_pretrained(tmp_path / "run/hf")
    assert exported.eos_token_id == [0, AutoTokenizer.from_pretrained(model).vocab["<|im_end|>"]]
    assert not own or exported.top_k == 7


def test_weights_later_than_the_checkpoint_move_aside_with_their_metrics(save, finished, capsys):
    shutil.rmtree(save / "checkpoints/iter_0000003")
    run(resumable_config(save.parent, run={"train_iters": 2}), worker=None)
    assert f"Moved it to {save / 'previous/1'}" in capsys.readouterr().out
    for name in ("hf/model.safetensors", "metrics.jsonl", "config.yaml"):
        assert (save / "previous/1" / name).read_bytes() == (finished / name).read_bytes()
        assert (save / name).read_bytes() != (finished / name).read_bytes()
    run(resumable_config(save.parent, run={"train_iters": 2}), worker=None)
    assert not (save / "previous/2").exists()


def test_loading_a_model_folder_that_holds_a_run_names_both(save, tmp_path, capsys):
    shutil.copytree(policy_folder(), save, dirs_exist_ok=True)
    run(resumable_config(tmp_path / "next", run={"train_iters": 0}, model=save))
    assert f"WITHOUT the run's training. For the trained weights, load {save}/hf" in capsys.readouterr().out
    run(resumable_config(tmp_path, run={"train_iters": 4}, model=save))
    assert "WITHOUT" not in capsys.readouterr().out


def test_stop_tokens_and_the_precision_of_untrained_models_count_as_changes(tmp_path):
    model = shutil.copytree(policy_folder(), tmp_path / "model")
    config = resumable_config(tmp_path, "ray_grpo", {"train_iters": 0, "eval_iters": 0}, model=model)
    run(config)
    (model / "generation_config.json").write_text('{"eos_token_id": 50}')
    changes = {
        "generate": config.generate.model_copy(update={"dtype": "bfloat16"}),
        "roles": config.roles | {"ref": config.roles["ref"].with_keys(bf16=True)},
    }
    listed = r"ref_config.bf16: false -> true\s+generate_config.dtype: .*\s+the stop tokens: .* 15, 50\]"
    with pytest.raises(UserError, match=listed):
        run(config.model_copy(update=changes))


def test_scores_on_other_held_out_data_are_not_compared(save, tmp_path):
    def best_after(**keys):
        run(resumable_config(tmp_path, run={"resume": "allow_changes", "lr": 0.0, **keys}))
        return best_checkpoint(list_checkpoints(save)[0])

    earlier = best_after(train_iters=4)
    harder = write_rows(tmp_path / "harder.jsonl", [{"question": "a", "answer": "xyzzy plugh"}])
    later = best_after(train_iters=5, valid_data_path=harder)
    assert (earlier.iteration, later.iteration) == (3, 5) and later.score < earlier.score
    assert best_after(train_iters=6, valid_data_path=harder).iteration == 5
