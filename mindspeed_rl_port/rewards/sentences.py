"""Picks the number that a response's prose gives as its answer."""
# ruff: noqa: RUF001

import re
from fractions import Fraction
from itertools import pairwise, takewhile

from mindspeed_rl_port.rewards.extraction import Marked
from mindspeed_rl_port.rewards.notation import lines_of, normalised, undecorated
from mindspeed_rl_port.rewards.quantities import (
    NUMBER,
    Quantity,
    bare_quantity,
    is_algebra,
    quantity_in_words,
    read_quantity,
)

Number = re.Match[str]

# A sentence that opens with a second guess belongs to the one before.
_SENTENCE_END = re.compile(
    r"(?i)(?:(?<=[.!?])(?<!approx\.)(?<!\bsq\.)(?<!\brs\.) |。)(?!or |maybe |perhaps )"
)
_CLAUSE_END = re.compile(r"[,;] (?=[^\W\d])")
_OPENING = re.compile(rf"{NUMBER.pattern}(?:[.,!]? *(?:\n|$)|[.,!] )")

# How sentences of each kind begin.
_CONCLUSION = re.compile(r"(?i)\W{0,6}(?:(?:therefore|thus|hence|so|in total|in all|finally)\b|因此|所以)")
_EXPLANATION = re.compile(r"(?i)\W{0,8}(?:(?:explanation|reason(?:ing)?|steps|here's (?:how|why))\b|解析)")
_CHECK = re.compile(
    r"(?i)\W{0,8}(?:(?:let's|let (?:me|us)|to|we can|as a|quick|sanity|double|now)[ ,-]+){0,3}"
    r"(?:check(?:ing)?|verify(?:ing)?|verification|confirm|验证|验算|检验)"
    r"(?: (?:this|that|it|(?:the|my|our) (?:answer|result|work|math)))?\**(?:[:,.]|$)"
)
_REMARK = re.compile(
    r"(?i)\W{0,8}(?:note\b|n\.?b\b|p\.?s\b|confidence|let me know|(?:i )?hope th|feel free|i am \d+%|注意?:)"
    r"|\W{0,8}(?:this|that|which) (?:matches|confirms|checks|agrees|is consistent)"
    r"|(?:this|that) (?:is \S+ (?:more|less|fewer) than|took \d+ steps)"
    r"|\((?=[^()]*[a-z]{3})[^()]*\)\.?$"
)

_BOLD = re.compile(r"\*\*([^*\n]{1,60})\*\*|\\(?:textbf|mathbf)\{([^{}]{1,60})\}")
_ASIDE = re.compile(r"\((?! ?(?:or|maybe|possibly|perhaps|或))[^()]*\)(?! ?[-+*/^=\d(])")
_REASON = re.compile(
    r"(?:\b(?:because|since|assuming|given that|if(?!.{0,80}\b(?:or|otherwise|then)\b))\b|因为)"
    r"(?!.{0,200}(?:, so |所以))"
)

# What stands beside a number that is denied, that only sets the scene, or that is part of a formula.
_DENIED = re.compile(
    r"(?i)(?:\bnot|n't|\bnever|(?<!\d is less )(?<!\d is smaller )\bthan|\binstead of|≠|\\neq?|不是)"
    r"(?: be| equal to)? ?$"
)
_SCENE = re.compile(
    r"(?i)\b(?:in|for|after|over|per|within|during|on|at|across|from|each|every|all|by|with|among|out of|"
    r"above|the|these|those|his|her|their|first|last|next|day|week|month|year|step) $|第$"
    r"|[a-z](?: ?\^\{?|_\{?)?$"  # as in m^2 and CO2
)
_SCENE_AFTER = re.compile(r" (?:more|less|fewer) than\b|[^\x00-\x7f]{0,3}(?:一共|总共|共)")
_MATHS_BEFORE = re.compile(
    r"(?:[\^√±>≤≥]|(?<!\d)(?<!\d )<|\w_|[\d)}] ?(?:[+*×·÷/]| [-x] )|\\(?!to|equiv)[a-z]+|\}\{|\bsqrt)"
    r" ?[{(]?$|\d[,.:]$"
)
_MATHS_AFTER = re.compile(
    r" ?(?:[-+*×·÷/x] ?[-\d(\\√π]|[√π^±<>≤≥]|[-+×÷]$|\d)| \*$|[,.:]\d|[(_]\w"
    r"| ?\\(?!\\$|n\b|square$|Omega$|mu [a-zA-Z])"
)
# With a space before them, most short words are prose. Some letters are units even without one.
_NO_VARIABLE = re.compile(r" (?!pi\b|sqrt|squared|cubed|[xyz]\b)|[mgshtLCFKVWJ]\b")

# What stands between two numbers that are both offered as the answer.
_GUESS = re.compile(r"(?i)\b(?:or|otherwise|maybe|perhaps|possibly|alternatively|could (?:also )?be)\b|或")
_RESTATED = re.compile(r"(?i)\bor,? (?:about|approximately|roughly|equivalently)")
_LISTED = re.compile(r"(?: ?(?:[,;]|and\b|to\b|、|和))* ?")


def stated_quantity(marked: Marked) -> Quantity | None:
    """The number in a marked answer, as in "18 eggs in 2 days" or "x = 9 * 2 = 18"."""
    passage = f"{marked.answer}\n{marked.below}"
    first, *others = _without_remarks(_sentences(passage)) or [""]
    opens_a_list = marked.below and re.match(r"(?s)\**(?:1\. .*\n\**2\. |Step \d)", passage)
    if not opens_a_list and (bare := bare_quantity(first) or quantity_in_words(undecorated(first))):
        beneath = bare_quantity("".join(lines_of(passage)[1:2]))
        is_listed = beneath and beneath.words == bare.words and not beneath.has_value_of(bare)
        return None if is_listed else bare
    working = takewhile(lambda sentence: not _EXPLANATION.match(sentence), others)
    goes_on = not NUMBER.search(first) or any(map(_CONCLUSION.match, working))
    if opens_a_list or first.rstrip("*").endswith((":", " is")) or (marked.may_be_working and goes_on):
        return concluded_quantity(passage)
    return _quantity_in(first, is_marked=True)


def concluded_quantity(response: str) -> Quantity | None:
    """The number that the response opens with, if it stands alone, or else that of its last statement."""
    sentences, text = _sentences(response), undecorated(response)
    if (opening := _OPENING.match(text)) and not text.startswith("1. "):  # which opens a list
        numbers = list(NUMBER.finditer(undecorated("".join(sentences[:1]))))
        return None if numbers and _is_hedged(numbers[0], numbers) else read_quantity(opening)
    statements = [sentence for sentence in _without_remarks(sentences) if NUMBER.search(sentence)]
    # A conclusion in bold stands, unless more is worked out after it.
    last = next((each for each in reversed(statements) if "=" in each or _CONCLUSION.match(each)), "")
    if _CONCLUSION.match(last) and _bold_values(last):
        return _quantity_in(last, is_marked=False)
    return _quantity_in(statements[-1], is_marked=False) if statements else None


def _sentences(text: str) -> list[str]:
    lines = lines_of(normalised(text))
    return [sentence for line in lines for sentence in _SENTENCE_END.split(line) if sentence]


def _without_remarks(sentences: list[str]) -> list[str]:
    """Drops the notes and checks that follow a number. A check lasts as long as its calculations do."""
    kept: list[str] = []
    has_number = is_checking = False
    for sentence in sentences:
        goes_on = is_checking and ("=" in sentence or not NUMBER.search(sentence))
        is_checking = has_number and (goes_on or bool(_CHECK.match(sentence)))
        if not is_checking and not (has_number and _REMARK.match(sentence)):
            kept.append(sentence)
            has_number = has_number or bool(NUMBER.search(sentence))
    return kept


def _quantity_in(sentence: str, is_marked: bool) -> Quantity | None:
    """Of several that might be meant, it is the first after a marker, and otherwise the last."""
    text = _main_clause(sentence)
    numbers = list(NUMBER.finditer(text))
    results = [number for number in numbers if not _follows(_DENIED, number)]
    results = _first_results(text, results) if is_marked else _after_last("=≈", text, results)
    likely = _in_bold(sentence, results) or [each for each in results if not _sets_the_scene(each)] or results
    if not likely:
        return None
    number = likely[0 if is_marked else -1]
    return None if _is_in_formula(number) or _is_hedged(number, numbers) else read_quantity(number)


def _main_clause(sentence: str) -> str:
    """Without asides and reasons, unless its only numbers are there."""
    text = undecorated(re.sub(r"\bfor (?=\\?\$\d)", "", sentence))  # "sells them for $18" sets no scene
    if NUMBER.search(shorter := _ASIDE.sub("", text)):
        text = shorter
    shorter = _REASON.split(text, maxsplit=1)[0]
    return shorter if NUMBER.search(shorter) else text


def _first_results(text: str, numbers: list[Number]) -> list[Number]:
    """Those of the first clause that states a number, as in "x = 9 * 2 = 18, so y = 3" and "18 = 9 * 2"."""
    first = next((number for number in numbers if not _follows(_SCENE, number)), None)
    end = _CLAUSE_END.search(text, first.end()) if first else None
    clause = text[: end.start()] if end else text
    results = _after_last("=", clause, [number for number in numbers if number.start() < len(clause)])
    is_reversed = results and _is_in_formula(results[0]) and bare_quantity(clause.partition("=")[0])
    return numbers[:1] if is_reversed else results


def _after_last(signs: str, text: str, numbers: list[Number]) -> list[Number]:
    """In "20 = x" the result comes first, and "9 * 2 =" has none."""
    last = max(map(text.rfind, signs))
    return [number for number in numbers if number.start() > last] or (numbers if text[last + 1 :] else [])


def _bold_values(sentence: str) -> set[Fraction]:
    return {found.value for groups in _BOLD.findall(sentence) if (found := bare_quantity("".join(groups)))}


def _sets_the_scene(number: Number) -> bool:
    return _follows(_SCENE, number) or bool(_SCENE_AFTER.match(number.string, number.end()))


def _in_bold(sentence: str, numbers: list[Number]) -> list[Number]:
    """Bold picks out a number only if the sentence uses it for that one alone."""
    bold = _bold_values(sentence)
    return [number for number in numbers if bold and (own := read_quantity(number)) and bold == {own.value}]


def _is_in_formula(number: Number) -> bool:
    after = number.string[number.end() :]
    multiplies = is_algebra(after) and not _NO_VARIABLE.match(after)
    return multiplies or _follows(_MATHS_BEFORE, number) or bool(_MATHS_AFTER.match(after))


def _follows(words: re.Pattern[str], number: Number) -> bool:
    return bool(words.search(number.string, max(number.start() - 24, 0), number.start()))


def _is_hedged(number: Number, numbers: list[Number]) -> bool:
    """Whether another guess stands beside it: "18 or 19", "x = 17 or x = 18", "between 17 and 19"."""
    return any(_are_rivals(*pair) for pair in pairwise(numbers) if number in pair)


def _are_rivals(left: Number, right: Number) -> bool:
    gap, first, second = left.string[left.end() : right.start()], read_quantity(left), read_quantity(right)
    if first and second and (first.has_value_of(second) or not first.has_unit_of(second)):
        return False  # "1/2 or 0.5", "90 minutes, or 1.5 hours"
    after = right.string[right.end() :]
    if re.match(" = [A-Za-z]", after) and not gap.startswith(" ="):
        return False  # "100/5 = 5x/5 or 20 = x"
    is_listed = _LISTED.fullmatch(gap) and not _follows(_SCENE, left) and not after.startswith(" is ")
    return bool(is_listed or (_GUESS.search(gap) and not _RESTATED.search(gap)))
