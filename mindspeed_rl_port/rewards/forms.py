"""How a reward function is called: in our form, in verl's or in TRL's, as its parameters' names say."""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean
from types import SimpleNamespace
from typing import Any, NamedTuple

from mindspeed_rl_port.errors import UserError

OUR_ARGUMENTS = ("response", "label", "row")
OUR_KEYWORDS = ("prompt", "messages", "finish_reason", "num_tokens", "tool_rounds")
_VERL_ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
# Words that say what a parameter expects. Others, such as `answer` and `solution`, could stand anywhere.
_WORDS_FOR = {
    "response": "response completion prediction pred predict reply",
    "label": "label labels gold gt target reference ref expected truth correct true",
    "row": "row info metadata",
    "something else": "source prompt query question problem messages queue reason tokens",
    "a list": "prompts queries responses sequences predictions predicts truths",
}
_MEANINGS = {word: meaning for meaning, words in _WORDS_FOR.items() for word in words.split()}
_NOT_A_ROW = (*OUR_ARGUMENTS[:2], *OUR_KEYWORDS, *_VERL_ARGUMENTS[:3], "completion", "labels", "prompts")
NO_ENVIRONMENTS = (
    "asks for TRL's `environments`, which stay behind when a verifier runs in a process of its own. "
    "Move its code into the environment's method `get_reward(self)`."
)
_FORMS = (
    "Write f(response, label, row), verl's f(data_source, solution_str, ground_truth, extra_info) "
    "or TRL's f(completions, **kwargs). Give other parameters defaults, or use functools.partial."
)


class Answer(NamedTuple):
    """All that a reward function may ask to know about one sample."""

    response: str
    label: str = ""
    row: Mapping[str, Any] = {}
    prompt: str = ""  # as the model saw it
    messages: Sequence[Mapping[str, Any]] = ()  # the conversation, which ends with the response
    finish_reason: str = "stop"
    ids: Sequence[int] = ()
    source: str = ""
    progress: tuple[int, int] = (0, 0)  # the iterations finished, and those of the whole run
    columns: Sequence[str] = ()  # of all the run's rows
    tool_rounds: int = 0  # the replies whose tool calls were answered
    num_asked: int | None = None  # with an agent, how many of the messages came before the model's first

    @property
    def num_tokens(self) -> int:
        return len(self.ids)


class Traits(NamedTuple):
    """What the controller, which never loads a function, must know about it."""

    takes_group: bool
    is_async: bool
    columns: tuple[str, ...]  # of the data, which it cannot do without
    overridden: tuple[str, ...]  # parameters that are given a value, though they have a default
    wants_environments: bool  # TRL's argument, by name or out of **kwargs


Logged = dict[str, Sequence[Any]]  # by name, a value for each answer


class Form:
    """Ours: one answer, by position."""

    takes_group = False
    nan_does_not_apply = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._parameters = inspect.signature(function).parameters
        self._bound = getattr(function, "keywords", {})  # by functools.partial

    @property
    def traits(self) -> Traits:
        bodies = self._function, inspect.unwrap(self._function), type(self._function).__call__
        is_async = any(map(inspect.iscoroutinefunction, bodies))
        given = [] if self.takes_group else [self._parameters[name] for name in self._keywords(Answer(""))]
        overridden = tuple(p.name for p in given if p.default is not p.empty and p.default)
        constants = getattr(getattr(bodies[1], "__code__", None), "co_consts", ())
        wants_environments = self.takes_group and "environments" in (*self._parameters, *constants)
        return Traits(self.takes_group, is_async, self._columns(), overridden, wants_environments)

    def mismatch(self) -> str | None:
        """Why the function cannot be called in this form."""
        by_position = [p for p in self._parameters.values() if p.kind < p.VAR_POSITIONAL]
        for parameter, given in zip(by_position, OUR_ARGUMENTS, strict=False):
            if _contradicts(parameter, given):
                return f"would be given the {given} as its `{parameter.name}`"
        if others := [p.name for p in by_position[len(OUR_ARGUMENTS) :] if p.name in _VERL_ARGUMENTS]:
            return f"has verl's `{others[0]}`, but no `solution_str`"
        try:
            inspect.signature(self._function).bind(*OUR_ARGUMENTS, **self._keywords(Answer("")))
        except TypeError as error:
            return f"must take three arguments, and perhaps {', '.join(OUR_KEYWORDS)} ({error})"
        return None

    def call(self, answers: Sequence[Answer], logged: Logged) -> Any:
        (answer,) = answers
        return self._function(answer.response, answer.label, answer.row, **self._keywords(answer))

    def _keywords(self, answer: Answer) -> dict[str, Any]:
        named = [name for name in OUR_KEYWORDS if name in self._parameters and name not in self._bound]
        return {name: getattr(answer, name) for name in named}

    def _columns(self) -> tuple[str, ...]:
        return ()


class _ByName(Form):
    """A form whose arguments are all keywords. A function without **kwargs gets those that it names."""

    def mismatch(self) -> str | None:
        offered = self._offered([Answer("", columns=self._columns())], {})
        try:
            inspect.signature(self._function).bind(**self._taken(offered))
        except TypeError as error:
            return f"cannot be called by its parameters' names ({error})"
        return None

    def call(self, answers: Sequence[Answer], logged: Logged) -> Any:
        return self._function(**self._taken(self._offered(answers, logged)))

    def _taken(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values())
        names = [name for name in offered if takes_all or name in self._parameters]
        return {name: offered[name] for name in names if name not in self._bound}

    def _offered(self, answers: Sequence[Answer], logged: Logged) -> dict[str, Any]:
        raise NotImplementedError


class _Verl(_ByName):
    def _offered(self, answers: Sequence[Answer], logged: Logged) -> dict[str, Any]:
        (answer,) = answers
        arguments = _verl_arguments(answer) | self._keywords(answer)
        if list(self._parameters)[:3:2] == ["solution_str", "extra_info"] and "extra_info" not in answer.row:
            arguments["extra_info"] = answer.row  # it has our form too, in which the third is the row
        return arguments


class _VerlBatch(_ByName):
    """For verl's batch reward manager."""

    takes_group = True

    def _offered(self, answers: Sequence[Answer], logged: Logged) -> dict[str, Any]:
        each = list(map(_verl_arguments, answers))
        return {f"{name}s": [arguments[name] for arguments in each] for name in _VERL_ARGUMENTS}


class _Trl(_ByName):
    takes_group = nan_does_not_apply = True

    def _columns(self) -> tuple[str, ...]:
        by_name = [p for p in self._parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return tuple(p.name for p in by_name if p.default is p.empty and p.name not in _TRL_ARGUMENTS)

    def _offered(self, answers: Sequence[Answer], logged: Logged) -> dict[str, Any]:
        row, (step, steps) = answers[0].row, answers[0].progress
        # A column that only other rows have is None here, as it is in one table of them all.
        columns = [name for name in (*row, *answers[0].columns) if name not in ("prompt", "completion")]
        metrics: dict[str, list[float]] = defaultdict(list)

        def log_metric(name: str, value: float) -> None:
            metrics[name].append(float(value))
            logged[name] = [fmean(metrics[name])] * len(answers)

        completions = self._parameters.get("completions")
        as_messages = _is_conversational(row) or (completions and "dict" in _annotation(completions).lower())
        return {name: [answer.row.get(name) for answer in answers] for name in columns} | {
            "prompts": [
                list(a.messages[: -len(_completion(a))]) if as_messages else _question(a) for a in answers
            ],
            "completions": [_completion(a) if as_messages else a.response for a in answers],
            "completion_ids": [list(answer.ids) for answer in answers],
            "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
            "log_metric": log_metric,
            "log_extra": lambda column, values: logged.update({column: values}),
        }


def form_of(name: str, function: Callable[..., Any]) -> Form:
    """Refuses a function that would be given arguments which its names contradict."""
    parameters = inspect.signature(function).parameters.keys()
    forms: list[type[Form]] = [Form]
    if "solution_str" in parameters:
        forms = [Form, _Verl] if parameters & {"label", "row"} else [_Verl, Form]
    elif "solution_strs" in parameters:
        forms = [_VerlBatch]
    elif parameters & {"completions", "completion_ids"}:
        forms = [_Trl]
    candidates = [form(function) for form in forms]
    if fitting := [form for form in candidates if not form.mismatch()]:
        return fitting[0]
    if "environments" in parameters:
        raise UserError(f"The verifier '{name}' {NO_ENVIRONMENTS}")
    raise UserError(f"The verifier '{name}' {candidates[0].mismatch()}. {_FORMS}")


def _contradicts(parameter: inspect.Parameter, given: str) -> bool:
    annotation = _annotation(parameter)
    if given == "row":
        is_option = isinstance(parameter.default, int | float | str) or annotation in ("bool", "int", "float")
        return is_option or parameter.name in _NOT_A_ROW
    meanings = {_MEANINGS[word] for word in parameter.name.lower().split("_") if word in _MEANINGS}
    wants_no_text = given == "response" and re.match(r"(int|float|[lL]ist|Sequence)\b", annotation)
    return bool(wants_no_text or (meanings and given not in meanings))


def _annotation(parameter: inspect.Parameter) -> str:
    return inspect.formatannotation(parameter.annotation).strip("'")


def _verl_arguments(answer: Answer) -> dict[str, Any]:
    """The ground truth keeps its type, since verl's is often a list or a dict."""
    row, reward_model = answer.row, _decoded(answer.row.get("reward_model"))
    truths = reward_model if isinstance(reward_model, dict) else row
    return {
        "data_source": row.get("data_source") or answer.source,
        "solution_str": answer.response,
        "ground_truth": truths.get("ground_truth", answer.label),
        "extra_info": _decoded(row.get("extra_info")) or {},
    }


def _decoded(cell: Any) -> Any:
    """A CSV file holds an object as JSON text."""
    with suppress(ValueError):
        return json.loads(cell) if isinstance(cell, str) and cell.startswith("{") else cell
    return cell


def _is_conversational(row: Mapping[str, Any]) -> bool:
    cells = [row["prompt"]] if "prompt" in row else row.values()
    firsts = (cell[0] for cell in cells if isinstance(cell, list) and cell)
    return any(isinstance(first, dict) and first.keys() & {"role", "from"} for first in firsts)


def _completion(answer: Answer) -> list[Mapping[str, Any]]:
    if answer.num_asked is None:
        return [{"role": "assistant", "content": answer.response}]
    return list(answer.messages[answer.num_asked :])


def _question(answer: Answer) -> Any:
    asked = [message["content"] for message in answer.messages if message["role"] == "user"]
    return asked[-1] if asked else answer.prompt
