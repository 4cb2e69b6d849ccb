"""What a call of a reward function comes to, for each answer: a score, "does not apply", or a failure."""

import math
import sysconfig
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mindspeed_rl_port.rewards.forms import Form, Logged

_LONGEST_CAUSE = 300
_NOT_THE_USERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))


class Outcome(NamedTuple):
    score: float | None  # None if the verifier does not apply, and NaN if it failed
    extras: Mapping[str, float | str] = {}  # the rest of a dict that it returned, and what it logged
    cause: str | None = None  # of its failure
    retry_after: float | None = None  # after an exception, the seconds that a server asked for, or 0


def failure(cause: str, retry_after: float | None = None) -> Outcome:
    return Outcome(math.nan, {}, cause, retry_after)


def timed_out(seconds: float) -> Outcome:
    return failure(f"gave no score within {seconds:g} s (rl_config.verifier_timeout)")


def raised(error: BaseException) -> Outcome:
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)] or frames)[-1]
    place = f"{Path(frame.filename).name}, line {frame.lineno}"
    return failure(f"raised {_shortened(f'{type(error).__name__}: {error}')} ({place})", _retry_after(error))


def returned(result: Any, form: Form, count: int, logged: Logged) -> list[Outcome]:
    values = _plain(result) if form.takes_group else [result]
    if not isinstance(values, list | tuple) or len(values) != count:
        return [failure(f"returned {_shortened(repr(result))}, not a list of {count} scores")] * count
    extras = [{name: each[i] for name, each in logged.items() if i < len(each)} for i in range(count)]
    return [_outcome(value, more, form) for value, more in zip(values, extras, strict=True)]


def _outcome(value: Any, extras: dict[str, Any], form: Form) -> Outcome:
    if isinstance(value, Mapping):
        if "score" not in value:
            return failure(f"returned a dict with no 'score', but {_shortened(repr(list(value)))}")
        value, extras = value["score"], extras | {key: value[key] for key in value if key != "score"}
    score = _number(value)
    if score is not None and math.isnan(score) and form.nan_does_not_apply:
        value = score = None
    if value is not None and (score is None or not math.isfinite(score)):
        return failure(f"returned {_shortened(repr(value))}, not a finite number")
    # As plain numbers and text, since the controller cannot import the user's classes.
    numbers = {key: _number(item) for key, item in extras.items() if item is not None}
    return Outcome(score, {str(key): str(extras[key]) if n is None else n for key, n in numbers.items()})


def _number(value: Any) -> float | None:
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):
        return math.ldexp(value, 0)  # unlike float(), it takes no text
    return None


def _plain(values: Any) -> Sequence[Any]:
    return values.tolist() if hasattr(values, "tolist") else values


def _retry_after(error: BaseException) -> float:
    """Errors of httpx, requests and openai hold a response. Those of urllib and aiohttp hold its headers."""
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        return max(0.0, float(getattr(error, "response", error).headers["Retry-After"]))  # type: ignore[union-attr]
    return 0.0


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_CAUSE else f"{line[:_LONGEST_CAUSE]}..."
