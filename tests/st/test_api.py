"""`msrl.train` and `msrl.evaluate`, from scripts, notebooks and threads."""

import json
import os
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import datasets
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mindspeed_rl_port as msrl
from mindspeed_rl_port.commands.main import main
from tests.support.recorded_run import QUESTIONS, STOPS, policy_folder, read_rows
from tests.support.talking_agents import qwen3_folder

slow = pytest.mark.slow
ROWS = [{"question": question, "answer": "1"} for question in QUESTIONS[:4]]
SETUP = """
import logging, os, signal, sys, warnings, zlib
import hydra, torch
from hydra.core.global_hydra import GlobalHydra

hydra.initialize(version_base=None)
signal.signal(signal.SIGTERM, print)

def state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    patched = torch.matmul, torch.zeros, torch.Tensor.type, torch.zeros(1).type(), torch.get_num_threads()
    logs = list(logging.root.handlers), logging.root.level
    return patched, dict(os.environ), handlers, list(warnings.filters), logs, GlobalHydra.instance().hydra

before = state()
import mindspeed_rl_port as msrl

config, modulus = {config!r}, 7
config["rl_config"] |= dict(
    verifier_function=[
        lambda response, label, row: zlib.crc32(response.encode()) % modulus,
        lambda response, label, row: len(row["question"]),
    ],
    adv_estimator=lambda rewards: rewards - rewards.mean(),
    policy_loss=lambda log_prob, old_log_prob, advantage: -advantage * torch.exp(log_prob - old_log_prob),
)
"""
TRAIN_TWICE = (
    "first = msrl.train(config)",
    "second = msrl.train(config, 'megatron_training.train_iters=2')",
    """
assert state() == before and torch.zeros(1).type() == "torch.FloatTensor"
assert not {"megatron", "ray", "transformers"} & set(sys.modules)
assert [row["iteration"] for row in second.metrics] == [1, 2] and second.metrics[:1] == first.metrics
assert second.model == second.folder / "hf" and (second.model / "config.json").exists()
""",
)


def sections(folder, ranks=1, rl=None, **run):
    model = {"load": str(policy_folder()), "device": "cpu", "bf16": False, "prompt_type": "empty"}
    data = {"data_path": ROWS, "global_batch_size": 4, "train_iters": 1, "save": str(folder / "run")}
    return {
        "megatron_training": model | data | run,
        "rl_config": {
            "n_samples_per_prompt": 3,
            "actor_resource": {"num_npus": ranks},
            "verifier_parallel": 1,
            "log_rollouts": "all",
            **(rl or {}),
        },
        "generate_config": {"sampling_config": {"max_tokens": 10}},
    }


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, sys.path)))
    monkeypatch.chdir(tmp_path)


@contextmanager
def script(folder, *cells):
    """It has no `if __name__` guard. Its output goes to the file `log`."""
    (folder / "script.py").write_text("\n".join(cells))
    with (folder / "log").open("w") as log:
        process = psutil.Popen([sys.executable, "script.py"], stdout=log, stderr=log, start_new_session=True)
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()


def run_script(folder, *cells):
    with script(folder, *cells) as process:
        assert process.wait(900) == 0, (folder / "log").read_text()
    return (folder / "log").read_text()


def notebook(*cells):
    import nbformat
    from jupyter_client import AsyncKernelManager
    from nbclient import NotebookClient

    pages = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    return NotebookClient(pages, km=AsyncKernelManager(ip="127.0.0.1"), timeout=900)


def shown(cell):
    return "".join(output.get("text", "") for output in cell.outputs)


def run_notebook(folder, *cells):
    """What the first training cell shows."""
    return shown(notebook(*cells).execute(cleanup_kc=True).cells[1])


def wait_for_an_iteration(folder):
    metrics, deadline = folder / "run" / "metrics.jsonl", time.monotonic() + 600
    while not (metrics.exists() and metrics.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def assert_saved_where_it_stopped(folder):
    last = read_rows(folder / "run" / "metrics.jsonl")[-1]["iteration"]
    assert (folder / "run" / "checkpoints" / f"iter_{last:07}").is_dir()


@pytest.mark.parametrize(
    ("run", "ranks"),
    [
        (run_script, 1),
        pytest.param(run_script, 2, marks=slow),
        pytest.param(run_notebook, 1, marks=slow),
        pytest.param(run_notebook, 2, marks=slow),
    ],
)
def test_training_twice_leaves_the_caller_as_it_was(tmp_path, capsys, run, ranks):
    output = run(tmp_path, SETUP.format(config=sections(tmp_path, ranks)), *TRAIN_TWICE)
    assert f"{ranks} cpu rank(s)" in output and "1/1  reward" in output and "Warning" not in output
    folder = tmp_path / "run"
    metrics, rows = read_rows(folder / "metrics.jsonl")[1], read_rows(folder / "rollouts/iter_0000002.jsonl")
    checksums = [zlib.crc32(row["response"].encode()) % 7 for row in rows]
    assert metrics["<python>:lambda_rewards/mean"] == pytest.approx(sum(checksums) / 12)
    assert metrics["<python>:lambda_2_rewards/mean"] == sum(map(len, QUESTIONS[:4])) / 4
    assert metrics["actor/grad_norm"] > 0

    assert main(["report", str(folder)]) == main(["export", str(folder), "exported"]) == 0
    assert main(["train", "--config-name", str(folder / "config.yaml")]) == 2
    error = capsys.readouterr().err
    assert "<python>:lambda_2 was passed to msrl.train" in error and "data_path = <python>:rows" in error


@slow
def test_a_script_resumes_in_a_new_process_unless_a_function_changed(tmp_path):
    setup = SETUP.format(config=sections(tmp_path))
    run_script(tmp_path, setup, TRAIN_TWICE[0])
    output = run_script(tmp_path, "# moved down\n", setup, TRAIN_TWICE[1])
    assert "2/2  reward" in output and "1/2  reward" not in output
    with pytest.raises(AssertionError, match=r"(?s)UserError: .*the code of <python>:lambda changed\n"):
        run_script(tmp_path, setup, "modulus = 8", TRAIN_TWICE[1])


def test_evaluate_from_a_thread_scores_what_transformers_answers(tmp_path):
    def checksum(response, label, row):
        return zlib.crc32(response.encode()) % 1000

    held_out = datasets.Dataset.from_list(ROWS)
    config = sections(tmp_path, rl={"verifier_function": checksum}, data_path=None, valid_data_path=held_out)
    del config["rl_config"]["n_samples_per_prompt"]  # only training needs groups
    with ThreadPoolExecutor(1) as thread:
        scores = thread.submit(msrl.evaluate, config).result()
    model, tokenizer = (
        kind.from_pretrained(policy_folder()) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    expected = []
    for row in ROWS:
        prompt = torch.tensor([tokenizer.encode(row["question"])])
        ids = model.generate(prompt, max_new_tokens=10, do_sample=False)[0, prompt.shape[1] :].tolist()
        text = tokenizer.decode(ids[:-1] if ids[-1] in STOPS else ids, skip_special_tokens=True)
        expected.append(checksum(text, "", row))
    assert scores["eval/score"] == pytest.approx(sum(expected) / 4)
    assert all(name.startswith("eval/") for name in scores)


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_then_reaches_the_caller(tmp_path, number):
    setup = SETUP.format(config=sections(tmp_path, train_iters=10**6))
    with script(tmp_path, setup, "signal.signal(signal.SIGTERM, signal.SIG_DFL)", TRAIN_TWICE[0]) as process:
        wait_for_an_iteration(tmp_path)
        os.killpg(process.pid, number)
        assert process.wait(200) == -number
    assert ("KeyboardInterrupt" in (tmp_path / "log").read_text()) == (number == signal.SIGINT)
    assert_saved_where_it_stopped(tmp_path)


@slow
def test_a_notebooks_interrupt_saves_and_the_kernel_goes_on(tmp_path):
    setup = SETUP.format(config=sections(tmp_path, train_iters=10**6))
    client = notebook(setup, TRAIN_TWICE[0], "print(state() == before)")
    client.allow_error_names = ["KeyboardInterrupt"]
    with ThreadPoolExecutor(1) as thread:
        executed = thread.submit(client.execute, cleanup_kc=True)
        wait_for_an_iteration(tmp_path)
        os.killpg(client.km.provisioner.pgid, signal.SIGINT)  # as Jupyter's button does
        cells = executed.result().cells
    assert cells[1].outputs[-1].ename == "KeyboardInterrupt" and "Saving and stopping" in shown(cells[1])
    assert shown(cells[2]) == "True\n"
    assert_saved_where_it_stopped(tmp_path)


@slow
def test_nothing_outlives_a_killed_caller(tmp_path):
    setup = SETUP.format(config=sections(tmp_path, 2, train_iters=10**6))
    with script(tmp_path, setup, TRAIN_TWICE[0]) as process:
        wait_for_an_iteration(tmp_path)
        everyone = process.children(recursive=True)
        (scratch,) = {part for each in everyone for part in each.cmdline() if "msrl-config-" in part}
    assert len(everyone) > 5 and not psutil.wait_procs(everyone, timeout=60)[1]
    assert not os.path.exists(scratch)


@slow
def test_a_controller_that_dies_is_a_run_error(tmp_path):
    with pytest.raises(msrl.RunError, match="died with exit code 3"):
        msrl.train(sections(tmp_path, rl={"adv_estimator": lambda rewards: os._exit(3)}))


def test_a_preset_a_path_and_a_mapping_take_overrides(tmp_path, capsys):
    mapping = {"defaults": ["grpo_smollm2_135m_cpu"], "megatron_training": {"model": "qwen25_7b"}}
    (tmp_path / "mine.yaml").write_text(json.dumps(mapping))
    for config in (mapping, "mine.yaml", {"defaults": ["mine"]}):
        with pytest.raises(msrl.UserError, match=r"(?s)tensor_model_parallel_size = 5.*28"):
            msrl.train(config, "actor_config.tensor_model_parallel_size=5")
    with pytest.raises(msrl.UserError, match=r"Did you mean rl_config\.epochs"):
        msrl.evaluate("grpo_smollm2_135m_cpu", "rl_config.epoch=2")
    assert f"Config: {tmp_path / 'mine.yaml'}" in capsys.readouterr().out


@slow
def test_an_error_imports_nothing_in_the_caller(tmp_path):
    call = f"try: msrl.train({sections(tmp_path, load='no such/model/here')!r})"
    report = "except msrl.UserError as error: print(error, 'torch' in sys.modules)"
    output = run_script(tmp_path, "import sys, mindspeed_rl_port as msrl", call, report)
    assert output.endswith("Give a Hugging Face folder or a hub id. False\n")


def test_torchrun_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "1")
    with pytest.raises(msrl.UserError, match="cannot run under torchrun"):
        msrl.train("grpo_smollm2_135m_cpu")


def test_importing_is_cheap_and_adds_no_warning_filter():
    code = (
        "import sys, warnings; before = list(warnings.filters); import mindspeed_rl_port;"
        "print(warnings.filters == before, {'torch', 'numpy', 'pydantic', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True set()\n"


@slow
def test_an_agent_a_tool_and_an_environment_can_be_given_directly(tmp_path):
    async def agent(messages, row, policy):
        return len((await policy([*messages, await policy(messages), *messages]))["content"])

    def tide(port: str) -> str:
        """Looks it up.

        Args:
            port: Its name.
        """

    class Boat:
        def reset(self, **row): ...

        def get_reward(self):
            return 0.25

    run = {"load": str(qwen3_folder()), "prompt_type": None, "valid_data_path": ROWS[:1]}
    trained = msrl.train(sections(tmp_path, rl={"agent": agent}, **run))
    assert trained.metrics[-1]["turns/mean"] == 2 and trained.metrics[-1]["actor/grad_norm"] > 0
    scores = msrl.evaluate(sections(tmp_path / "b", rl={"tools": [tide], "environment": Boat}, **run))
    (answer,) = read_rows(tmp_path / "b/run/eval/iter_0000000.jsonl")
    assert scores["eval/score"] == 0.25
    assert '"name": "tide"' in AutoTokenizer.from_pretrained(qwen3_folder()).decode(answer["prompt_ids"])
