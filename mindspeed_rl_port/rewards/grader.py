"""Grades groups of answers in the background. Each call of a verifier is a thread that waits on a process."""

import math
import os
import random
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import chain

from mindspeed_rl_port.config.references import References, function_as_written
from mindspeed_rl_port.config.schema.agents import ToolSettings
from mindspeed_rl_port.config.schema.rl import RewardSettings
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.forms import NO_ENVIRONMENTS, Answer
from mindspeed_rl_port.rewards.outcomes import Outcome, failure, timed_out
from mindspeed_rl_port.rewards.processes import DiedError, Pool

MOST_AUTOMATIC_PROCESSES = 8
AUTOMATIC_CONCURRENCY = 128
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 60.0
PAUSE_GROWTH = 1.5  # less than the usual 2, since a whole batch waits for its unluckiest call
_GRACE_SECONDS = 2.0  # for a process to report that an async call is late, before it counts as stuck
_SECONDS_BETWEEN_CHECKS = 0.2

Calls = list[list["futures.Future[list[Outcome]]"]]  # for each verifier, those that cover a group, in order


@dataclass(frozen=True)
class Grade:
    reward: float = 0.0  # the weighted sum. NaN if it failed, and there is no verifier_failure_score
    outcomes: Mapping[str, Outcome] = field(default_factory=dict)  # by the verifiers' stored names
    cause: str | None = None  # of its failure


class Grader(AbstractContextManager["Grader"]):
    def __init__(self, settings: RewardSettings, references: References, has_reward_model: bool) -> None:
        self._settings, self._has_reward_model = settings, has_reward_model
        self._stored_names = [function_as_written(name, references) for name in settings.verifier_function]
        self._columns: list[str] = []
        self._pool = Pool(settings.verifier_function)
        try:
            process = self._pool.take()  # so that a verifier that cannot load is refused at once
        except BaseException:
            self._pool.close()
            raise
        self._traits = process.traits
        self._pool.give_back(process)
        self._make_threads()

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    @property
    def notices(self) -> list[str]:
        return [
            f"The verifier '{name}' is given each sample's `{parameter}`, so its default is never used. "
            "If it is an option of yours, rename it."
            for name, traits in self._traits.items()
            for parameter in traits.overridden
        ]

    def expect_columns(self, columns: Collection[str]) -> None:
        """Those of all the training rows, or of all the held-out rows."""
        self._columns = sorted({*self._columns, *columns})
        has_environment = isinstance(self._settings, ToolSettings) and self._settings.environment
        for name, traits in self._traits.items():
            if has_environment and traits.wants_environments and "environments" not in columns:
                raise UserError(f"The verifier '{name}' {NO_ENVIRONMENTS}")
            if missing := [column for column in traits.columns if column not in columns]:
                raise UserError(
                    f"The verifier '{name}' has TRL's form, so its parameter `{missing[0]}` asks for a "
                    f"column of that name. The data has {', '.join(sorted(columns))}. Rename one of the two."
                )

    def submit(self, group: Sequence[Answer]) -> Calls:
        group = [answer._replace(columns=self._columns) for answer in group]
        return [
            [
                self._threads[name].submit(self._with_retries, name, answers)
                for answers in ([group] if self._traits[name].takes_group else [[each] for each in group])
            ]
            for name in (self._settings.verifier_function if group else ())
        ]

    def grades(self, calls: Calls, check: Callable[[], None] = lambda: None) -> list[Grade]:
        """Waits for them. `check` is called again and again meanwhile, and may raise to give up."""
        for call in chain(*calls):
            check()
            while futures.wait([call], _SECONDS_BETWEEN_CHECKS).not_done:
                check()
            call.result()  # raises at once if no process can start
        by_verifier = [chain.from_iterable(call.result() for call in own) for own in calls]
        return list(map(self._grade, zip(*by_verifier, strict=True)))

    def cancel(self) -> None:
        """Gives up on all work, and ends every process. Later work starts new ones."""
        executors = {self._plain_threads, *self._threads.values()}
        for threads in executors:
            threads.shutdown(wait=False, cancel_futures=True)
        self._pool.close()
        for threads in executors:
            threads.shutdown()
        self._pool = Pool(self._settings.verifier_function)
        self._make_threads()

    def _make_threads(self) -> None:
        """Their number is the limit on calls at once. A call keeps its place while it waits to try again."""
        parallel = self._settings.verifier_parallel
        in_flight = self._settings.verifier_concurrency or parallel or AUTOMATIC_CONCURRENCY
        self._plain_threads = futures.ThreadPoolExecutor(
            parallel or min(os.cpu_count() or 1, MOST_AUTOMATIC_PROCESSES)
        )
        self._threads = {
            name: futures.ThreadPoolExecutor(in_flight) if traits.is_async else self._plain_threads
            for name, traits in self._traits.items()
        }

    def _with_retries(self, name: str, answers: Sequence[Answer]) -> list[Outcome]:
        call = self._among_others if self._traits[name].is_async else self._alone
        outcomes, pause = call(name, answers), FIRST_PAUSE_SECONDS
        for _ in range(self._settings.verifier_retries):
            if (asked := outcomes[0].retry_after) is None:
                break
            # Chance keeps calls that were refused together from coming back together.
            if self._pool.closed.wait(min(asked + pause * random.uniform(0.8, 1.2), LONGEST_PAUSE_SECONDS)):
                break
            outcomes, pause = call(name, answers), min(PAUSE_GROWTH * pause, LONGEST_PAUSE_SECONDS)
        return outcomes

    def _among_others(self, name: str, answers: Sequence[Answer]) -> list[Outcome]:
        seconds = self._settings.verifier_timeout * len(answers)
        with suppress(DiedError, TimeoutError):
            process = self._pool.shared_by_calls_of(name)
            if outcomes := process.ask((name, answers, seconds), seconds + _GRACE_SECONDS):
                return outcomes
        # Some call blocked or ended their process. Alone, only that one fails.
        return self._plain_threads.submit(self._alone, name, answers).result()

    def _alone(self, name: str, answers: Sequence[Answer]) -> list[Outcome]:
        process, seconds = self._pool.take(), self._settings.verifier_timeout * len(answers)
        try:
            return process.ask((name, answers, seconds), seconds) or [timed_out(seconds)] * len(answers)
        except DiedError as death:
            return [failure(str(death))] * len(answers)
        except TimeoutError:
            return [timed_out(seconds)] * len(answers)
        finally:
            self._pool.give_back(process)

    def _grade(self, outcomes: Sequence[Outcome]) -> Grade:
        failure_score = self._settings.verifier_failure_score
        failure_score = math.nan if failure_score is None else failure_score
        outcomes = [each._replace(score=failure_score) if each.cause else each for each in outcomes]
        by_name = dict(zip(self._stored_names, outcomes, strict=True))
        weighted = zip(self._settings.verifier_weight, outcomes, strict=True)
        terms = [weight * outcome.score for weight, outcome in weighted if outcome.score is not None]
        if not terms and not self._has_reward_model:
            return Grade(failure_score, by_name, f"no verifier applies: {', '.join(by_name)} returned None")
        causes = (f"{name} {outcome.cause}" for name, outcome in by_name.items() if outcome.cause)
        return Grade(float(sum(terms)), by_name, next(causes, None))
