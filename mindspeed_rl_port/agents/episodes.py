"""The groups that an iteration trains on: sampled, scored, and filtered if the run asks for it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from statistics import fmean

from mindspeed_rl_port.agents.background import Background
from mindspeed_rl_port.agents.collector import Collector
from mindspeed_rl_port.agents.episode import Episode, Group
from mindspeed_rl_port.agents.in_flight import Filter, InFlight
from mindspeed_rl_port.agents.play import Player
from mindspeed_rl_port.agents.scores import (
    agent_metrics,
    by_verifier,
    failure_fields,
    has_rewards,
    means,
    report_failures,
)
from mindspeed_rl_port.algorithms.advantages import overlong_penalty
from mindspeed_rl_port.config.references import function_as_written
from mindspeed_rl_port.errors import RunError
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.run.run import Run
from mindspeed_rl_port.tracking.metrics import Metrics

_KEYS_RENAMED = {"mean": "mean_"}  # of a verifier's dict, since NAME_rewards/mean is its score


class Episodes(AbstractContextManager["Episodes"]):
    def __init__(self, run: Run, rollout: Rollout, player: Player) -> None:
        self._run, self._rl, self._rollout = run, run.config.rl, rollout
        self._new_collector = partial(Collector, run.job, rollout, run.roles.get("reward"))
        self._player = player
        rl, wanted, per_round = self._rl, run.config.groups_per_update, run.config.run.global_batch_size
        self._most_rounds = rl.filter_groups_max_batches if rl.filter_groups_enable else 1
        if self._most_rounds <= 0:  # with no limit, one pass over the data is as far as trying again can help
            self._most_rounds = math.ceil((len(run.job.examples.train) + wanted) / per_round)
        self._collector = self._new_collector(replace(player, with_routes=rl.routing_replay))
        most_groups = self._most_rounds * per_round
        self._in_flight = InFlight(run, self._collector, Filter(self._passes_filter, most_groups))
        runs_ahead = bool(rl.max_staleness) and rollout.is_separate
        self._background = Background(self._in_flight.work_ahead if runs_ahead else None)

    def __exit__(self, *exception: object) -> None:
        self._background.close()
        self._collector.__exit__(*exception)

    def take(self, iteration: int) -> tuple[list[Group], Metrics]:
        rl, config = self._rl, self._run.config
        seen: list[Group] = []
        kept: list[Group] = []
        for groups in self._rounds(iteration):
            seen += groups
            self._report_failures(iteration, list(chain(*groups)), list(chain(*seen)))
            kept += filter(None, map(self._graded, filter(self._passes_filter, groups)))
            if len(kept) >= config.groups_per_update:
                break
        sampled, rounds = list(chain(*seen)), math.ceil(len(seen) / config.run.global_batch_size)
        failed = sum(bool(episode.cause) for episode in sampled)
        if rl.filter_groups_enable:
            self._report_shortfall(len(kept), config.groups_per_update, rounds, failed)
        metrics = {
            "train/num_gen_batches": rounds,
            **(
                {"reward/flat_groups": fmean(map(self._is_flat, seen))}
                if has_rewards(sampled, config)
                else {}
            ),
            "response_length/clip_ratio": fmean(episode.is_cut_off for episode in sampled),
            "reward/failed": failed,
            "reward/failed_ratio": failed / len(sampled),
        }
        if rl.max_staleness:
            metrics["rollout/groups_in_flight"] = len(self._in_flight)
        self._background.start()
        return kept[: config.groups_per_update], metrics | self._mean_scores(sampled) | agent_metrics(sampled)

    @contextmanager
    def held(self) -> Iterator[None]:
        """The block has the sampler to itself. A checkpoint holds the episodes as they are after it."""
        self._background.stop()
        yield
        self._in_flight.note_state()
        self._background.start()

    @contextmanager
    def set_aside(self) -> Iterator[Collector]:
        """A collector for held-out rows. The groups in flight wait, so an evaluation changes no sample."""
        with self.held(), self._rollout.set_aside(), self._new_collector(self._player) as collector:
            yield collector

    def _rounds(self, iteration: int) -> Iterator[list[Group]]:
        """With stale samples, a filter's surplus stays in flight. Without, it would be too old to train."""
        if self._rl.max_staleness:
            with self._run.job.phase("rollout"):
                self._background.stop()
            yield self._in_flight.take_ready()
        else:
            for number in range(self._most_rounds):
                yield self._in_flight.take_round(iteration, number * self._run.config.run.global_batch_size)

    def _graded(self, group: Group) -> Group:
        return [self._with_length_penalty(episode) for episode in group if not math.isnan(episode.reward)]

    def _passes_filter(self, group: Group) -> bool:
        if not self._rl.filter_groups_enable or self._run.config.distills:  # a teacher tells tokens apart
            return True
        return bool(graded := self._graded(group)) and self._is_informative(graded)

    def _is_flat(self, group: Group) -> bool:
        """A group that failures left with nothing to compare has another cause than equal rewards."""
        graded = self._graded(group)
        return len({episode.reward for episode in graded}) == 1 and len(graded) >= min(2, len(group))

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
        if len(self._run.job.examples.sources) > 1 and has_rewards(sampled, self._run.config):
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
