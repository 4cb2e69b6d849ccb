"""Numbers with their units, as they stand in undecorated text."""
# ruff: noqa: RUF001

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from mindspeed_rl_port.rewards.notation import undecorated

LONGEST_NUMBER = 4000  # characters. Only a looping model writes more, and reading them would be slow
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALES |= {"万": 10**4, "亿": 10**8}
_DIGITS = r"(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++)"
NUMBER = re.compile(
    r"(?P<minus>(?<![A-Za-z0-9)])-)?(?:(?P<whole>\d++) (?:and )?(?=\d++/\d))?"
    rf"(?P<top>{_DIGITS}(?:[eE][-+]?\d{{1,3}}(?!\d))?)(?: ?/ ?(?P<bottom>{_DIGITS}))?"
    rf"(?: ?(?P<scale>{'|'.join(SCALES)})(?![a-z]))?(?P<percent> ?(?:%|per ?cent\b))?"
)
# Each unit's usual short form, and then its other spellings in the singular.
_SPELLINGS = """
    m meter metre 米, cm centimeter centimetre 厘米, mm millimeter millimetre,
    km kilometer kilometre 千米 公里, in inch inche, ft foot feet, yd yard, mi mile,
    g gram 克, kg kilogram 千克, mg milligram, lb pound, oz ounce, l liter litre 升, ml milliliter millilitre,
    s sec second 秒, min minute 分钟, h hr hour 小时, d day 天, wk week 周, mo month, yr year 年,
    am, pm, gal gallon, ton tonne,
    c celsius, f fahrenheit, k kelvin, j joule, w watt, v volt, n newton"""
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split(",") for name in names.split()}
_NO_ALGEBRA = re.compile(r"[mgslhA-Z]|sq|st|nd|rd|th")  # other small letters are variables
_UNIT_WORDS = re.compile(r"(?:[ /]?[^\W\d_]{1,24}(?:\^\{?-?\d\}?)?){1,4}")
_END_OF_UNIT = re.compile(r" (?:in|for|on|at|to|of|after|each|every|a|and|or|is|are|total|left)\b")
_ALGEBRA = re.compile(r"[a-zα-λν-ω]{1,2}|sin|cos|tan|log|exp|sqrt|xyz|abc|factorial|squared|cubed")
_SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_ANY_WORD = "|".join(_WORDS)
_IN_WORDS = re.compile(rf"(?i)({_ANY_WORD})(?:(?<=ty)[- ]({_ANY_WORD}))?(?: (?!{_ANY_WORD})[a-z]+)?")


class Quantity(NamedTuple):
    value: Fraction
    is_percent: bool = False
    unit: frozenset[str] = frozenset()  # the known measures in it, each in one spelling
    words: frozenset[str] = frozenset()  # all that follow the number, in the singular

    def has_value_of(self, other: "Quantity") -> bool:
        """35% is 35, and also 0.35. It is not 0.35%, and 1000% is not taken for the whole number 10."""
        percent, plain = (self, other) if self.is_percent else (other, self)
        may_be_share = percent.is_percent and not plain.is_percent and plain.value.denominator > 1
        return self.value == other.value or (may_be_share and percent.value == 100 * plain.value)

    def has_unit_of(self, other: "Quantity") -> bool:
        """Either may leave its unit out."""
        return self.unit <= other.unit or other.unit <= self.unit

    def matches(self, other: "Quantity") -> bool:
        """Where both name what they count, they must share a word: "5 north" is not "5 south"."""
        are_counts = self.words and other.words and not (self.unit or other.unit)
        counts_differ = are_counts and self.words.isdisjoint(other.words)
        return self.has_value_of(other) and self.has_unit_of(other) and not counts_differ


def read_quantity(number: re.Match[str]) -> Quantity | None:
    """A match of NUMBER, with the words that follow it."""
    if len(number[0]) > LONGEST_NUMBER:
        return None
    parts = number["whole"] or "0", number["top"], number["bottom"] or "1"
    whole, top, bottom = (Fraction(Decimal(part.replace(",", ""))) for part in parts)
    if not bottom:
        return None
    value = (whole + top / bottom) * SCALES.get(number["scale"], 1)
    after = _UNIT_WORDS.match(number.string, number.end())
    words = re.findall(r"[^\W\d_]+", _END_OF_UNIT.split(after[0])[0].lower()) if after else []
    unit, singular = filter(None, map(measure, words)), (re.sub("e?s?$", "", word) for word in words)
    signed = -value if number["minus"] else value
    return Quantity(signed, bool(number["percent"]), frozenset(unit), frozenset(singular))


def bare_quantity(text: str) -> Quantity | None:
    """If the text is a number and at most a unit. `2x`, `2 pi` and `4 July` are not."""
    text = undecorated(text).removeprefix("+")
    if not (number := NUMBER.match(text)):
        return None
    after = text[number.end() :]
    return read_quantity(number) if not after or _is_unit(after) else None


def quantity_in_words(text: str) -> Quantity | None:
    """A whole number below 100 and at most one more word, as in "eighteen eggs"."""
    words = _IN_WORDS.fullmatch(text)
    if not words or text.lower().endswith((*SCALES, "half", "third", "thirds", "quarter", "quarters")):
        return None
    return Quantity(Fraction(sum(_WORDS[word.lower()] for word in words.groups() if word)))


def is_algebra(after_number: str) -> bool:
    """Whether these letters multiply the number before them. `5 m` is a length, and `5m` may not be."""
    letters = "".join(re.findall(r"^ ?([A-Za-zα-ω]+)", after_number))
    if len(letters) == 1 and not after_number.startswith(" "):
        return True
    is_unit = _NO_ALGEBRA.fullmatch(letters) or (len(letters) > 1 and measure(letters))
    return not is_unit and bool(_ALGEBRA.fullmatch(letters.lower()))


def _is_unit(text: str) -> bool:
    if not _UNIT_WORDS.fullmatch(text) or _END_OF_UNIT.search(text, 1):
        return False
    is_name = any(not measure(word) for word in re.findall(r"[A-Z][a-z]{2,}", text))
    return not (is_name or is_algebra(text) or any(is_algebra(f" {word}") for word in text.split()))


def measure(word: str) -> str | None:
    """The short form of a known unit."""
    word = word.lower()
    return _UNITS.get(word.removesuffix("s") if len(word) > 2 else word)
