"""Warnings that say why a run is not learning."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mindspeed_rl_port.tracking.display import REWARD_METRICS

IN_A_ROW = 3  # iterations; a symptom that is there from the first one is reported at once
REPEAT_AFTER = 100  # iterations
MANY_FAILED = 0.25
MOST_CUT_OFF = 0.5
MOST_LOGPROB_ERROR = 1.05
MOST_TOOL_ERRORS = 0.5
LEAST_ESS = 0.5


@dataclass
class Finding:
    text: str
    first: int
    last: int


class Diagnosis:
    def __init__(self, cuts_on_purpose: bool, uses_tools: bool) -> None:
        self.findings: dict[str, Finding] = {}
        self.reported: dict[str, int] = {}  # the iteration at which each was last shown
        self._cuts_on_purpose, self._uses_tools = cuts_on_purpose, uses_tools
        self._streaks: Counter[str] = Counter()

    def add(self, iteration: int, metrics: Mapping[str, float]) -> list[str]:
        """The warnings to show now."""
        symptoms = dict(self._symptoms(metrics))
        drifted = self._streaks["drift"]
        self._streaks = Counter({name: self._streaks[name] + 1 for name in symptoms})
        if "rollout/logprob_error" not in metrics:  # a batch of stale tokens says nothing about the sampler
            self._streaks["drift"] = drifted
        due = []
        for name, text in symptoms.items():
            if self._streaks[name] < min(IN_A_ROW, iteration):
                continue
            first = iteration - self._streaks[name] + 1
            finding = self.findings.setdefault(name, Finding(text, first, iteration))
            finding.text, finding.last = text, iteration
            if iteration - self.reported.get(name, -REPEAT_AFTER) >= REPEAT_AFTER:
                self.reported[name] = iteration
                due.append(text)
        return due

    def _symptoms(self, metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        if "critic/score/max" in metrics:  # PPO learns from differences between prompts too
            is_flat = metrics["critic/score/max"] == metrics.get("critic/score/min")
        else:
            is_flat = metrics.get("reward/flat_groups", 0) >= 1
        has_agent, failed = "turns/mean" in metrics, metrics.get("reward/failed_ratio", 0)
        if failed >= MANY_FAILED and has_agent:
            yield (
                "failed",
                f"{failed:.0%} of the episodes failed. rollouts/failed_*.jsonl has each cause, with its "
                "conversation. Mend the agent, the verifier or the tool's service that it names, or raise "
                "the timeout that it names.",
            )
        elif failed >= MANY_FAILED:
            yield (
                "failed",
                f"The verifiers failed on {failed:.0%} of the samples. rollouts/failed_*.jsonl has each "
                "cause, with its line and row. Mend the function, or raise rl_config.verifier_timeout if it "
                "is slow and verifier_retries if it calls a service.",
            )
        elif is_flat and not metrics.get("distill/coef"):
            mean = "".join(f" (mean {metrics[name]:.3g})" for name in REWARD_METRICS if name in metrics)
            yield (
                "flat",
                f"All rewards are equal among the answers to each prompt{mean}, so they teach nothing. "
                "Read the samples in report.html. If right answers score low, rl_config.verifier_function "
                "does not match their form or the labels. If all are right or all are wrong, use other "
                "prompts, or raise rl_config.n_samples_per_prompt or the sampling temperature.",
            )
        cut_off = metrics.get("response_length/clip_ratio", 0)
        # A teacher rates each token, so only a reward needs the end of an answer.
        only_distills = "distill/coef" in metrics and metrics.keys().isdisjoint(REWARD_METRICS)
        is_cut_off = cut_off > MOST_CUT_OFF and not (self._cuts_on_purpose or only_distills)
        if is_cut_off and has_agent:
            yield (
                "cut_off",
                f"Most episodes are cut off: {cut_off:.0%} reached a length limit. One turn is limited by "
                "generate_config.sampling_config.max_tokens, and all turns with their tools' results by "
                "rl_config.max_total_response_length, and by generate_config.max_model_len if it is set. "
                "Where the tools' schemas take a prompt past rl_config.max_prompt_length, the replies lose "
                "that room too.",
            )
        elif is_cut_off:
            yield (
                "cut_off",
                f"Most answers are cut off: {cut_off:.0%} reached the length limit before a stop token. "
                "Raise generate_config.sampling_config.max_tokens, and max_model_len if it is set. If they "
                "run on after answering, prompt_type or the EOS token does not suit the model. If you want "
                "shorter answers than it gives now, this is normal at first.",
            )
        if self._uses_tools and metrics.get("tool_calls/mean") == 0:
            yield (
                "no_calls",
                "No episode calls a tool, so the reward cannot teach their use. Read the conversations in "
                "report.html. Ask for the tool in the prompt, or first teach the form of a call with SFT.",
            )
        if (tool_errors := metrics.get("tool_errors/ratio", 0)) > MOST_TOOL_ERRORS:
            yield (
                "tool_errors",
                f"Most tool calls end in an error: {tool_errors:.0%} were malformed or made the tool fail. "
                "The conversations in report.html show each error as the model got it. Mend the tool or its "
                "description, or first teach the form of a call with SFT.",
            )
        yield from _sampler_symptoms(metrics)


def _sampler_symptoms(metrics: Mapping[str, float]) -> Iterator[tuple[str, str]]:
    error = metrics.get("rollout/logprob_error", 1)
    if not error <= MOST_LOGPROB_ERROR:
        yield (
            "drift",
            f"The sampler and the trainer are drifting apart: rollout/logprob_error is {error:.3g}, "
            "where 1 is agreement. Updates then follow samples that this policy would not give. Give "
            "generate_config.dtype the training precision, set hidden_dropout=0, and run `msrl verify`. "
            "If it lasts, suspect the rollout engine's weights, and try another generate_config.backend.",
        )
    if (ess := metrics.get("importance/ess", 1)) < LEAST_ESS:
        stale = "Lower lr or rl_config.max_staleness. " if metrics.get("staleness/max") else ""
        narrow = "Widen rl_config.importance_sampling_range. " if metrics.get("importance/masked") else ""
        yield (
            "ess",
            f"Few tokens carry the update: the importance weights' effective sample size is {ess:.0%}, "
            f"because the samples are far from what this policy would give. {stale}{narrow}If it lasts, run "
            "`msrl verify`, and suspect the rollout engine's weights.",
        )
