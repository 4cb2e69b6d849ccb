"""The groups that an iteration trains on: sampled, scored, and filtered if the run asks for it."""

import math
from dataclasses import replace
from itertools import chain, count
from statistics import fmean

from mindspeed_rl_port.agents.collector import Collector
from mindspeed_rl_port.agents.episode import Episode, Group
from mindspeed_rl_port.agents.scores import agent_metrics, by_verifier, failure_fields, means, report_failures
from mindspeed_rl_port.algorithms.advantages import overlong_penalty
from mindspeed_rl_port.config.references import function_as_written
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.metrics import Metrics

_KEYS_RENAMED = {"mean": "mean_"}  # of a verifier's dict, since NAME_rewards/mean is its score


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
            groups = self._collector.collect(prompts, rl.n_samples_per_prompt, iteration, first)
            sampled += (latest := list(chain(*groups)))
            self._report_failures(iteration, latest, sampled)
            for group in groups:
                graded = [self._with_length_penalty(e) for e in group if not math.isnan(e.reward)]
                # A group that failures left with nothing to compare has another cause than equal rewards.
                flat += len({e.reward for e in graded}) == 1 and len(graded) >= min(2, len(group))
                if graded and (not rl.filter_groups_enable or self._is_informative(graded)):
                    kept.append(graded)
            if len(kept) >= wanted or rounds >= most_rounds or not rl.filter_groups_enable:
                break
        failed = sum(bool(episode.cause) for episode in sampled)
        if rl.filter_groups_enable:
            self._report_shortfall(len(kept), wanted, rounds, failed)
        metrics = {
            "train/num_gen_batches": rounds,
            "reward/flat_groups": flat / (rounds * per_round),
            "response_length/clip_ratio": fmean(episode.is_cut_off for episode in sampled),
            "reward/failed": failed,
            "reward/failed_ratio": failed / len(sampled),
        }
        return kept[:wanted], metrics | self._mean_scores(sampled) | agent_metrics(sampled)

    def _report_failures(self, iteration: int, latest: list[Episode], sampled: list[Episode]) -> None:
        rows = (e.as_row() | e.sampling() | failure_fields(e) for e in sampled if e.cause)
        self._run.folder.log_samples("failed", iteration, rows)
        score = self._rl.verifier_failure_score
        consequence = "are left out" if score is None else f"get the verifier_failure_score of {score:g}"
        report_failures(latest, "samples", consequence, self._run.job.note)

    def _mean_scores(self, sampled: list[Episode]) -> Metrics:
        metrics = means(
            (f"{name}_rewards/{'mean' if key is None else _KEYS_RENAMED.get(key, key)}", value)
            for (name, key), values in by_verifier(sampled).items()
            for value in values
        )
        if len(self._run.job.examples.sources) > 1:
            metrics |= means((f"reward/source/{e.prompt.source}", e.reward) for e in sampled)
        return metrics

    def _with_length_penalty(self, episode: Episode) -> Episode:
        rl = self._rl
        if not rl.overlong_buffer_enable:
            return episode
        buffer, factor = rl.overlong_buffer, rl.overlong_buffer_penalty_factor
        length = rl.rollout_max_tokens if episode.ran_out else episode.length  # no turn holds what overflowed
        penalty = overlong_penalty(length, rl.rollout_max_tokens, buffer, factor)
        return replace(episode, reward=episode.reward - penalty)

    def _is_informative(self, group: Group) -> bool:
        """By the filter's verifier, or else the agent's own score, or else the reward."""
        rl = self._rl
        for name in (function_as_written(rl.filter_groups_metric, self._run.config.references), rl.scorer):
            if all(name in e.outcomes for e in group) and (
                scores := {e.outcomes[name].score for e in group} - {None}
            ):
                break
        else:
            scores = {e.reward for e in group}
        return len(scores) > 1 or rl.n_samples_per_prompt == 1

    def _report_shortfall(self, kept: int, wanted: int, rounds: int, failed: int) -> None:
        state, metric = self._run.state, self._rl.filter_groups_metric
        empty = state.empty_in_a_row = 0 if kept else state.empty_in_a_row + 1
        if empty >= self._rl.max_empty_iterations:
            raise RunError(
                f"For {empty} iterations in a row, all samples of every prompt had the same "
                f"{metric} score, so there is nothing to learn from. The prompts are too hard or too easy, "
                "or the verifier does not match the answers. Check those, or raise "
                "rl_config.n_samples_per_prompt or filter_groups_max_batches."
                + f" First mend the verifier: it failed on {failed} samples of the last iteration."
                * bool(failed)
            )
        if kept < wanted:
            action = "Training on those." if kept else "Skipping this update."
            self._run.job.note(
                f"After {rounds} round(s), {kept} of the {wanted} groups wanted vary in {metric}. {action}"
            )
