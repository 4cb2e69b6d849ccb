"""A workload in TRL, with the fastest settings that we found for it."""

import time
from dataclasses import dataclass
from functools import partial
from operator import add
from unittest.mock import patch

from datasets import Dataset, disable_progress_bars
from peft import LoraConfig
from transformers import PrinterCallback, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.resident import peak_gib, settled_clock
from benchmarks.scripted_agent import result_of
from benchmarks.varied_reward import reward
from benchmarks.workloads import LEARNING_RATE, Iteration, Report, Trial, Workload


@dataclass
class Stopwatch(TrainerCallback):
    """From the end of one optimizer step to the end of the next."""

    device: str
    report: Report

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._restart()

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        whole = settled_clock(self.device) - self._start
        self.report(Iteration(whole, self.generate, 0.0, self.tokens, peak_gib(self.device)))
        self._restart()

    def _restart(self) -> None:
        self._start, self.generate, self.tokens = time.perf_counter(), 0.0, 0


def run(trial: Trial, report: Report, dtype: str, micro_batch: int, lora_rank: int = 0) -> None:
    workload, rows, model, device, folder, saves = trial
    watch = Stopwatch(device, report)
    per_step = workload.prompts * (workload.samples if workload.algorithm == "grpo" else 1)
    micro_batch = min(micro_batch, per_step)
    settings = {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "model_init_kwargs": {"dtype": dtype},
        "bf16": False,  # so no autocast, and no fp32 copy of bf16 weights
        "activation_checkpointing": False,
        "optim": "adamw_torch_npu_fused" if device == "npu" else "adamw_torch_fused",
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": per_step // micro_batch,
        "max_steps": len(rows) // workload.prompts,
        "report_to": "none",
        "save_strategy": "steps" if saves else "no",
        "save_steps": len(rows) // workload.prompts,
        "disable_tqdm": True,
    }
    disable_progress_bars()
    lora = LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear") if lora_rank else None
    build = partial(_grpo, lora=lora) if workload.algorithm == "grpo" else _dpo
    with patch("trl.trainer.base_trainer._BaseTrainer._send_telemetry"):
        trainer = build(workload, model, Dataset.from_list(rows), settings, watch)
    trainer.add_callback(watch)
    trainer.remove_callback(PrinterCallback)
    trainer.train()


def _grpo(
    workload: Workload, model: str, rows: Dataset, settings: dict, watch: Stopwatch, lora: LoraConfig | None
) -> GRPOTrainer:
    def rollout(prompts, trainer):
        """As in TRL's own tool loop, each turn is one call of `generate` on the whole conversations.

        That call computes every row until the last has ended, so cutting a row afterwards costs the same.
        """
        start, prompt_ids = settled_clock(watch.device), trainer._tokenize_prompts(prompts)[0]
        completions, masks = [[] for _ in prompts], [[] for _ in prompts]
        for turns_left in reversed(range(workload.turns)):
            contexts = list(map(add, prompt_ids, completions))
            answers = trainer._generate_single_turn(contexts, None, {}, workload.samples)[0]
            for completion, mask, ids, length in zip(
                completions, masks, answers, workload.answers, strict=True
            ):
                result = result_of(ids, workload.result_tokens if turns_left else 0)
                completion += ids[:length] + result
                mask += [1] * len(ids[:length]) + [0] * len(result)
        watch.generate += settled_clock(watch.device) - start
        watch.tokens += sum(map(sum, masks))
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    def rewards(completions, **unused):
        return list(map(reward, completions))

    tokens = max(workload.answers)
    config = GRPOConfig(
        beta=0.0,
        num_generations=workload.samples,
        max_completion_length=tokens,
        generation_kwargs={"min_new_tokens": tokens},
        cache_implementation="static",
        shuffle_dataset=False,
        **settings,
    )
    return GRPOTrainer(model, rewards, config, rows, peft_config=lora, rollout_func=rollout)


def _dpo(workload: Workload, model: str, rows: Dataset, settings: dict, watch: Stopwatch) -> DPOTrainer:
    def before(module, args):
        watch.generate -= settled_clock(watch.device)

    def after(module, args, output):
        watch.generate += settled_clock(watch.device)

    class Counted(DPOTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            watch.tokens += int(inputs["completion_mask"].sum())
            return super().compute_loss(model, inputs, *args, **kwargs)

    config = DPOConfig(train_sampling_strategy="sequential", **settings)
    trainer = Counted(model, args=config, train_dataset=rows)
    trainer.ref_model.register_forward_pre_hook(before)
    trainer.ref_model.register_forward_hook(after)
    return trainer
