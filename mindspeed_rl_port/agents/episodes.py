"""The groups that an iteration trains on: sampled, scored, and filtered if the run asks for it."""

import math
from dataclasses import replace
from itertools import count
from statistics import fmean

import numpy as np

from mindspeed_rl_port.agents.collector import Collector
from mindspeed_rl_port.agents.episode import Episode, Group
from mindspeed_rl_port.algorithms.advantages import overlong_penalty
from mindspeed_rl_port.config.references import function_as_written
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.metrics import Metrics


class Episodes:
    def __init__(self, run: Run, collector: Collector) -> None:
        self._run, self._collector, self._rl = run, collector, run.config.rl

    def take(self, iteration: int) -> tuple[list[Group], Metrics]:
        run, rl, per_round = self._run, self._rl, self._run.config.run.global_batch_size
        wanted = rl.filter_groups_train_batch_size if rl.filter_groups_enable else per_round
        most_rounds = rl.filter_groups_max_batches
        if most_rounds <= 0:  # with no limit, a pass over all the data is as far as trying again can help
            most_rounds = math.ceil((len(run.job.examples.train) + wanted) / per_round)
        sampled: list[Episode] = []
        kept: list[Group] = []
        flat = 0
        for rounds in count(1):
            prompts, first = run.next_examples(), (rounds - 1) * per_round
            for group in self._collector.collect(prompts, rl.n_samples_per_prompt, iteration, first):
                sampled += group
                graded = [self._with_length_penalty(e) for e in group if not math.isnan(e.reward)]
                flat += len({episode.reward for episode in graded}) <= 1
                if graded and (not rl.filter_groups_enable or self._is_informative(graded)):
                    kept.append(graded)
            if len(kept) >= wanted or rounds >= most_rounds or not rl.filter_groups_enable:
                break
        if rl.filter_groups_enable:
            self._report_shortfall(len(kept), wanted, rounds)
        metrics = {
            "train/num_gen_batches": rounds,
            "reward/flat_groups": flat / (rounds * per_round),
            "response_length/clip_ratio": fmean(episode.is_cut_off for episode in sampled),
            "reward/failed": sum(math.isnan(episode.reward) for episode in sampled),
        }
        for name in sampled[0].scores:
            written = function_as_written(name, run.config.references)
            metrics[f"{written}_rewards/mean"] = float(np.nanmean([e.scores[name] for e in sampled]))
        return kept[:wanted], metrics

    def _with_length_penalty(self, episode: Episode) -> Episode:
        rl = self._rl
        if not rl.overlong_buffer_enable:
            return episode
        buffer, factor = rl.overlong_buffer, rl.overlong_buffer_penalty_factor
        penalty = overlong_penalty(episode.num_sampled, rl.rollout_max_tokens, buffer, factor)
        return replace(episode, reward=episode.reward - penalty)

    def _is_informative(self, group: Group) -> bool:
        scores = {episode.scores[self._rl.filter_groups_metric] for episode in group}
        return len(scores) > 1 or self._rl.n_samples_per_prompt == 1

    def _report_shortfall(self, kept: int, wanted: int, rounds: int) -> None:
        state, metric = self._run.state, self._rl.filter_groups_metric
        empty = state.empty_in_a_row = 0 if kept else state.empty_in_a_row + 1
        if empty >= self._rl.max_empty_iterations:
            raise RunError(
                f"For {empty} iterations in a row, all samples of every prompt had the same "
                f"{metric} score, so there is nothing to learn from. The prompts are too hard or too easy, "
                "or the verifier does not match the answers. Check those, or raise "
                "rl_config.n_samples_per_prompt or filter_groups_max_batches."
            )
        if kept < wanted:
            action = "Training on those." if kept else "Skipping this update."
            self._run.job.note(
                f"After {rounds} round(s), {kept} of the {wanted} groups wanted vary in {metric}. {action}"
            )
