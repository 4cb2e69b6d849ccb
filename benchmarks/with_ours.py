"""A workload in this trainer, through `msrl train`'s own code, with default settings."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from unittest.mock import patch

from torch import Tensor

from benchmarks import scripted_agent, varied_reward
from benchmarks.resident import peak_gib
from benchmarks.workloads import LEARNING_RATE, Iteration, Report, Trial
from mindspeed_rl_port import controller
from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.config.rules.validate import validate
from mindspeed_rl_port.rollout.turns import Request
from mindspeed_rl_port.tracking.monitor import Monitor
from mindspeed_rl_port.weights.stream import stream_tensors


class _Measured(Exception):
    """Ends the run ahead of its final checkpoint."""


def run(trial: Trial, report: Report, lora_rank: int = 0) -> None:
    workload, rows, model, device, folder, saves = trial
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sections = {
        "megatron_training": {
            "stage": "dpo",
            "device": device,
            "load": model,
            "save": str(folder / "run"),
            "data_path": str(folder / "rows.jsonl"),
            "prompt_type": "empty",
            "no_shuffle": True,
            "global_batch_size": workload.prompts,
            "train_iters": len(rows) // workload.prompts,
            "lr": LEARNING_RATE,
        }
    }
    if lora_rank:
        lora = {"lora_target_modules": "all-linear", "lora_r": lora_rank, "lora_alpha": lora_rank}
        sections["megatron_training"] |= lora
    if workload.algorithm == "grpo":
        sections["megatron_training"]["stage"] = "ray_grpo"
        sections["rl_config"] = {
            "n_samples_per_prompt": workload.samples,
            "max_prompt_length": workload.prompt_tokens[1] + 1,
            "init_kl_coef": 0,
            "verifier_function": f"{varied_reward.__file__}:reward",
        }
        sections["generate_config"] = {
            "backend": "builtin",  # TRL's side has no vLLM either
            "sampling_config": {"max_tokens": max(workload.answers)},
        }
    if workload.turns > 1:
        del sections["megatron_training"]["prompt_type"], sections["rl_config"]["verifier_function"]
        sections["rl_config"] |= {
            "agent": f"{scripted_agent.__file__}:agent",
            "max_prompt_length": 2 * workload.prompt_tokens[1],  # with room for the unused chat template
            "max_total_response_length": workload.turns * (max(workload.answers) + workload.result_tokens),
        }
    config = config_from_dict(sections)
    validate(config)

    streamed: list[int] = []  # the bytes of each tensor, since the last iteration

    lengths = cycle(workload.answers)

    def scripted(*fields: object) -> Request:
        return replace(Request(*fields), max_tokens=next(lengths))

    def counted(*args: object) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in stream_tensors(*args):
            streamed.append(tensor.nbytes)
            yield name, tensor

    def record(monitor: Monitor, iteration: int, metrics: dict[str, float]) -> None:
        assert not metrics.get("train/skipped_samples") and metrics["actor/grad_norm"] > 0
        # A shared prompt counts once, and gives its last token to each answer.
        answer_tokens = metrics["tokens/useful"] - sum(prompt - 1 for prompt, _ in workload.groups)
        if config.on_policy:
            answer_tokens = metrics["response_length/mean"] * metrics["train/samples"]
        first = metrics["timing/rollout" if config.on_policy else "timing/reference_model"]
        report(
            Iteration(
                metrics["timing/all"],
                first,
                metrics.get("timing/resharding_to_infer", 0.0),
                round(answer_tokens),
                peak_gib(device),
                sum(streamed),
            )
        )
        streamed.clear()
        if iteration == config.run.train_iters and not saves:
            raise _Measured

    with (
        patch.object(Monitor, "log", autospec=True, side_effect=record),
        patch("mindspeed_rl_port.engine.engine.stream_tensors", counted),  # one rank runs in this process
        patch("mindspeed_rl_port.agents.policy.Request", scripted),
        patch("mindspeed_rl_port.rollout.stops.Stops.ids", lambda *_: ()),  # agents cannot have ignore_eos
        patch("mindspeed_rl_port.run.saving.Saver.rescue"),  # which would save when _Measured ends the run
        suppress(_Measured),
    ):
        controller.run("train", config)
