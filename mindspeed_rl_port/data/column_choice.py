"""Chooses a file's columns once, from all of its rows. So a gap in one is never filled from another."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from mindspeed_rl_port.data.cells import folded, is_filled, look_up, truth_of
from mindspeed_rl_port.data.examples import RowKind
from mindspeed_rl_port.data.saved_messages import begins_like_messages, saved_messages
from mindspeed_rl_port.errors import UserError

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
# For each key of `map_keys`, the columns tried when it is not set.
USUAL_COLUMNS = {
    "prompt": ("prompt", "question", "problem", "instruction", *CONVERSATION_COLUMNS, "问题", "query"),
    "query": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "response": ("response", "output", "completion", "answer", "labels", "答案", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "keep": ("label", "kto_tag"),
}
# In RL, a column that names the right answer comes before one that may hold any model's reply.
_ANSWERS = ("labels", "reward_model.ground_truth", "answer", "ground_truth", "答案")
_OTHER_ANSWERS = (
    "label",
    *(f"{word}_answer" for word in ("final", "gold", "golden", "correct", "expected", "reference")),
    *("answers.text", "answers", "golden_answers", "gold", "target", "solution"),
)
_FIRST_RELEASES_ANSWERS = ("labels", "reward_model.ground_truth", "answer", "label", "ground_truth", "答案")
REPLY_COLUMNS = ("response", "output", "completion")
LABEL_COLUMNS = (*_ANSWERS, *_OTHER_ANSWERS, *REPLY_COLUMNS)
VAGUE_ANSWERS = ("label", "target", "solution")  # these may also hold a category, a verdict or a derivation
_NUMBERS = {"number", "0 or 1"}
_MEDIA = re.compile(
    r"(?!.*(docker|container|sandbox))"  # an agent's environment starts from such an image
    r"(.*_)?(image|img|picture|video|audio)s?(_?\d+|_(url|path|file|byte)s?)?|multi_modal_data"
)


class Survey:
    """What the columns of one file hold."""

    def __init__(self, map_keys: Mapping[str, str | None]) -> None:
        self.map_keys = map_keys
        self.rows = 0
        self.names: dict[str, str] = {}  # every column as it is spelled, by its folded name
        self.filled: Counter[str] = Counter()  # rows, by folded name
        self.media: Counter[str] = Counter()  # likewise, those with an image, a video or audio
        self._watched = {*LABEL_COLUMNS, *(name for names in USUAL_COLUMNS.values() for name in names)}
        self._watched |= {folded(column) for column in map_keys.values() if column}
        self._inner = {name for name in (*LABEL_COLUMNS, *map_keys.values()) if name and "." in name}
        self._forms: dict[str, set[str]] = {}
        self._together: set[frozenset[str]] = set()  # the watched columns that some row has filled

    def add(self, values: Mapping[str, Any]) -> None:
        self.rows += 1
        cells = dict(values)
        for name in self._inner:
            with suppress(UserError):  # shown when the row is built
                if look_up(values, name.partition(".")[0]) is not None:
                    cells[name] = look_up(values, name)
        together = []
        for spelled, value in cells.items():
            self.names.setdefault(name := folded(spelled), spelled)
            if is_filled(value):
                self.filled[name] += 1
                if _is_for_media(name) and truth_of(value) is not False:  # has_image: false, or n_images: 0
                    self.media[name] += 1
                if name in self._watched:
                    together.append(name)
                    self._forms.setdefault(name, set()).add(_form(value))
        self._together.add(frozenset(together))

    def forms(self, column: str) -> set[str]:
        return self._forms.get(folded(column), set())

    def first_of(self, columns: Iterable[str]) -> tuple[str, ...]:
        """The first that has values, and its other names: those that no row has beside it, as after `cat`."""
        columns, chosen = list(columns), list[str]()
        for column in filter(self.forms, columns):
            if not any(column in row and not row.isdisjoint(chosen) for row in self._together):
                chosen.append(column)
        return tuple(chosen or [column for column in columns if column in self.names][:1])


@lru_cache(maxsize=1024)
def _is_for_media(column: str) -> bool:
    return bool(_MEDIA.fullmatch(column))


def _form(value: Any) -> str:
    if begins_like_messages(value):
        is_saved = saved_messages(value)
        return "saved reply" if saved_messages(value, True) else "saved messages" if is_saved else "lookalike"
    if isinstance(value, list | dict | bytes):
        return "nested"
    if (truth := truth_of(value)) is None:
        return "number" if re.fullmatch(r"\s*-?\d[\d.,/]*\s*", str(value)) else "text"
    return "truth" if str(value).strip().lower() == str(truth).lower() else "0 or 1"


@dataclass(frozen=True)
class Choice:
    columns: dict[str, tuple[str, ...]]  # by the key of `map_keys`. Several are names of one column
    survey: Survey

    def holds_saved_messages(self, key: str, column: str) -> bool:
        """A reply that spells out a whole conversation is text: the model is to learn to write one."""
        forms = {"saved reply"} if key == "response" else {"saved reply", "saved messages"}
        return not forms.isdisjoint(self.survey.forms(column))


def choose(survey: Survey, kind: RowKind, as_first_release: bool = False) -> Choice:
    """`as_first_release` is for a run that began then. Each of its rows still takes any column of a key that
    has a value, though never a reply for a missing label, and it gains no label or filter that it lacked.
    """
    columns: dict[str, tuple[str, ...]] = {}

    def settle(key: str, candidates: Iterable[str]) -> None:
        if key in survey.map_keys:
            columns[key] = (named,) if (named := survey.map_keys[key]) else ()
        else:
            columns[key] = tuple(candidates) if as_first_release else survey.first_of(candidates)

    def holding(forms: set[str], candidates: Iterable[str]) -> list[str]:
        return [column for column in candidates if survey.forms(column) <= forms]

    text, (system, *other_systems) = {"text", "truth", *_NUMBERS}, USUAL_COLUMNS["system"]
    settle("prompt", _prompt_candidates(survey, kind))
    # A column called `prompt` is complete, so a context beside it is for the verifier or a repeat.
    asked_in = next(filter(survey.forms, columns["prompt"]), "")
    lacks_context = folded(asked_in) in ("question", "instruction", "query", "问题")
    settle("query", ["input", *holding(text, ["context"] if lacks_context else [])])
    settle("system", [system, *holding(text, other_systems)])
    for key in ("history", "chosen", "rejected"):
        settle(key, USUAL_COLUMNS[key])
    is_prompt = kind.endswith("prompt")
    settle(
        "response",
        _label_candidates(survey, kind, as_first_release) if is_prompt else USUAL_COLUMNS["response"],
    )
    # KTO's rows say whether their reply is a good one, which matters if it is learned or compared with.
    takes_reply = kind == "labelled prompt" and set(columns["response"]) & set(REPLY_COLUMNS)
    is_judged = (takes_reply or kind == "demonstration") and not as_first_release
    settle("keep", holding({"truth"}, USUAL_COLUMNS["keep"] if is_judged else ()))
    return Choice(columns, survey)


def _prompt_candidates(survey: Survey, kind: RowKind) -> list[str]:
    """Chat data sets often repeat their first question in a `prompt` column."""
    has_reply = any(map(survey.forms, USUAL_COLUMNS["response"]))
    whole = ["messages"] if has_reply else CONVERSATION_COLUMNS
    forms = {"nested"} if has_reply else {"nested", "saved messages"}
    first = [column for column in whole if survey.forms(column) & forms and kind == "demonstration"]
    return list(dict.fromkeys([*first, *USUAL_COLUMNS["prompt"]]))


def _label_candidates(survey: Survey, kind: RowKind, as_first_release: bool) -> list[str]:
    is_required = kind == "labelled prompt"
    answers = list(_FIRST_RELEASES_ANSWERS if as_first_release else _ANSWERS + _OTHER_ANSWERS)
    replies = [column for column in REPLY_COLUMNS if column != "completion" or not as_first_release]
    is_kto = is_required and survey.forms("label") == {"truth"}
    judged = [column for column in replies if column != "completion" or is_kto]
    if survey.forms("label") <= {"truth", "0 or 1"} and any(map(survey.forms, judged)):
        answers.remove("label")  # it says whether the reply is right
    if any(survey.forms(column) <= _NUMBERS for column in filter(survey.forms, replies)):
        # Bare numbers are right answers sooner than words in a column with a vague name are.
        answers = [name for name in answers if name not in VAGUE_ANSWERS or survey.forms(name) <= _NUMBERS]
    # Even where all the answers are missing, replies must not take their place.
    is_withheld = survey.names.keys() & set(_ANSWERS) and (is_required or not as_first_release)
    return answers if is_withheld or any(map(survey.forms, answers)) else replies
