"""One spelling for what models write in many: Markdown, LaTeX, currency and full-width forms.

A looping model repeats anything thousands of times. So no pattern of the verifiers may scan an unbounded run
again from each of its characters: runs are bounded, or anchored at their start.
"""
# ruff: noqa: RUF001

import re
import unicodedata

_SUPERSCRIPTS = re.compile("⁻?[⁰¹²³⁴-⁹]+")
_FRACTION_SIGN = re.compile("[¼-¾⅐-⅞]")
_STYLE = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|tt|sf)|mbox|boldsymbol|bm|underline|emph|fbox)"
_FRAME = re.compile(r"```\w*|</?(?i:solution)>|\\(?:begin|end)\{\w+\*?\}|(?:[\s$*_=:-]|\\[\[\]()])*+")
_ARGUMENT = r" ?(?:\{ ?(-?[\d.,]+) ?\}|(\d))"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"<<[^<>\n]*>>", ""),  # GSM8K's calculator
        (r"\\\\", "\u2063"),  # a matrix's line break, kept from the rules on commands
        (r"\b((?:Step|Day|Week|Month|Year) \d++)[: ](?=\d)", r"\1: "),
        (r"\{,\}|,\\!", ","),
        (r"(?<=\d)(?<!\d{4})(?:\\[, ]| )(?=\d{3}(?!\d))", ","),
        (r"(?<=[=${]) ?- (?=[\d\\])", "-"),
        (r"\\(?:text)?color\{\w*\}|<\|\w+\|>", ""),
        (r"</?(?:[bipsu]|em|strong|code|br|span|div|li|td|(?i:answer|result|output|solution))>", ""),
        *[(_STYLE + r" ?\{([^{}]*)\}", r" \1 ")] * 2,  # one style may hold another
        (r"\\(?:left|right|displaystyle|[lL]arge|therefore|euro|pounds|blacksquare|qed|checkmark)\b", ""),
        (r"\\[!()\[\]]|\^\{ (?:st|nd|rd|th) \}", ""),
        (r"\^ ?\{?\\circ\}?|°", " "),
        (
            r"\\?\$|[€£¥₹₩₽`]|\*{2,}(?!(?<=\d\*\*)\d)|__+|\\(?:begin|end)\{(?:align|equation|gather)\w*\*?\}",
            "",
        ),
        (r"\\[,;: ]|\\q?quad\b|~|&(?= ?=)|(?<==)&|^&", " "),
        (r"\\&", "&"),
        (r"<(-?[\d.,]+)>", r"\1"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\%", "%"),
        (r"\\approx\b", "≈"),
        (r"[=-]>|⇒|\\(?:(?:Long)?[Rr]ightarrow|implies)\b", "="),
        (r" +", " "),
        (r"(?<=\d)(?=\\frac)", " "),  # a mixed number's whole part is no numerator
        (rf"\\frac{_ARGUMENT}{_ARGUMENT}", r"\1\2/\3\4"),
        (r"--(?=\d+/)", ""),
        (r"(?<=\d) ?(?:\\times|\\cdot|[×x*·]) ?10 ?\^ ?(?:[{(] ?([-+]?\d+) ?[})]|([-+]?\d+))", r"e\1\2"),
        (r"(?<![\d.])10 ?\^ ?(?:\{ ?([-+]?\d+) ?\}(?!\d)|([-+]?\d+))", r"1e\1\2"),
        (r"(?i)\bnegative (?=\d)", "-"),
        ("\u2063", r"\\\\"),
    )
]


def normalised(text: str) -> str:
    """Full-width forms and signs in their ASCII spelling, with single spaces. Markup stays."""
    # Unicode's own normalisation would turn five squared into 52, and one and a half into 11/2.
    text = _SUPERSCRIPTS.sub(r"^{\g<0>}", _FRACTION_SIGN.sub(r" \g<0>", text))
    text = re.sub(r"，(?!(?<=\d，)\d{3}(?!\d))", ", ", text)
    text = unicodedata.normalize("NFKC", text).translate(
        str.maketrans("−–⁄‘’“”", "--/''\"\"", "\u200b\ufeff")
    )
    return re.sub(r" ?\n ?", "\n", re.sub(r"[^\S\n]+", " ", text)).strip()


def undecorated(text: str) -> str:
    """Drops what does not change an answer, and writes fractions as `1/2` and powers of ten as `2e-3`."""
    text = normalised(text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip().rstrip(".。").strip()


def lines_of(text: str) -> list[str]:
    """Without bullets, and without lines that only open or close a block. A calculation stays on one line."""
    text = re.sub(r"(?:(?<==)|(?<=\\\\))\n(?=[\d\\&$])|\n(?=&? ?=[^=>])", " ", text)
    lines = (re.sub(r"^(?:[-*•>]|#+) ", "", line) for line in text.split("\n"))
    return [line for line in lines if not _FRAME.fullmatch(line)]


def comparable(text: str) -> str:
    """What is left of a text answer without its case, spaces, and the quotes and stops around it."""
    return re.sub(r"[\s%]+", "", undecorated(text)).strip("\"'*_.!。「」").casefold()
