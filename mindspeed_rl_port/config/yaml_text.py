"""YAML as editors save it, read within limits. Tags that would build objects are refused."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

MOST_BYTES = 2**18
MOST_DEPTH = 32
MOST_VALUES = 10_000  # with every alias written out
# YAML would read a folder called 2024_01 as 202401, or one called 1.10 as 1.1.
_TEXT_KEYS = re.compile(r"load|save|ref_model|input|output_prefix|.*_(path|dir|project|exp_name)")
_TAG = "tag:yaml.org,2002:"


def bom_encoding(start: bytes) -> str | None:
    marks = {
        "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
        "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
        "utf-8-sig": (codecs.BOM_UTF8,),
    }
    return next((encoding for encoding, mark in marks.items() if start.startswith(mark)), None)


def holds_text(key: str) -> bool:
    return bool(_TEXT_KEYS.fullmatch(key.replace("-", "_")))


def read_text(file: Path) -> str:
    """Bytes that are not UTF-8 become U+FFFD, which is harmless in a comment and refused in a value."""
    with file.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is over the limit of {MOST_BYTES // 1024} KiB.")
    return content.decode(bom_encoding(content) or "utf-8", errors="replace")


def parse(text: str, name: str) -> Any:
    """Raises yaml.YAMLError or ValueError."""
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    # Text pasted from a web page has no-break spaces in its indents and after its keys.
    text = re.sub(r"(?m)^[-\xa0 ]*([\w-]+:\xa0)?", lambda start: start[0].replace("\xa0", " "), text)
    try:
        documents = _documents(text, name)
    except yaml.scanner.ScannerError as error:
        # Tabs mean what they look like, unless other lines are indented with spaces.
        if "\t" not in text:
            raise
        indents = "".join(re.findall(r"(?m)^[ \t]+(?=[^\s#])", text))
        if " " in indents and "\t" in indents:
            raise ValueError(f"{error}\nIt is indented with both tabs and spaces. Use spaces only.") from None
        documents = _documents(text.replace("\t", " "), name)
    if len(documents) > 1:
        raise ValueError("it holds several documents. Remove the `---` between them.")
    return documents[0] if documents else None


def _documents(text: str, name: str) -> list[Any]:
    loader = _Loader(text)
    loader.name = name
    documents = []
    try:
        while loader.check_data():
            documents.append(loader.get_data())
    except LookupError:  # how PyYAML meets `!!bool maybe`
        raise _refuse("a value does not suit its tag", loader.get_mark()) from None
    return [document for document in documents if document is not None]


def _refuse(problem: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # values and levels, of each finished node

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self._values
        self._depth += 1
        self._check_limits(self._depth, event.start_mark)
        node = super().compose_node(parent, index)
        assert node is not None
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            is_scalar = isinstance(node, yaml.ScalarNode)
            children = [] if is_scalar else node.value
            if isinstance(node, yaml.MappingNode):
                children = [child for pair in children for child in pair]
            levels = 1 + max((self._extents[child][1] for child in children), default=0)
            self._extents[node] = (self._values - before + 1 + is_scalar * len(node.value) // 100, levels)
        elif node not in self._extents:
            raise _refuse("an alias refers to itself", event.start_mark)
        values, levels = self._extents[node]
        self._values = before + values
        self._check_limits(self._depth + levels, event.start_mark)
        return node

    def _check_limits(self, depth: int, mark: Any) -> None:
        if depth > MOST_DEPTH:
            raise _refuse(f"it is nested past the limit of {MOST_DEPTH} levels", mark)
        if self._values > MOST_VALUES:
            raise _refuse(f"with aliases written out, it is over the limit of {MOST_VALUES} values", mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode) or key.tag == f"{_TAG}merge":
                continue
            if (spelling := key.value.replace("-", "_")) in seen:
                raise _refuse(f"found duplicate key {key.value}", key.start_mark)
            seen.add(spelling)
            if holds_text(key.value) and value.tag in (f"{_TAG}int", f"{_TAG}float"):
                value.tag = f"{_TAG}str"
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        text = str(self.construct_scalar(node))
        if re.search("[\0\ufffd\ud800-\udfff]", text):
            raise _refuse("the text is not UTF-8. Save the file as UTF-8", node.start_mark)
        return text if node.style else text.strip("\xa0\u3000\u200b")

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 reads 0123 as 83 and 1:30 as 90."""
        text = self.construct_text(node)
        return int(text) if re.fullmatch(r"[-+]?\d+", text) else text if ":" in text else int(text, 0)


_Loader.add_implicit_resolver(
    f"{_TAG}float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_decimal)
for _kind in ("str", "timestamp", "value"):
    _Loader.add_constructor(f"{_TAG}{_kind}", _Loader.construct_text)
for _kind in ("binary", "set", "omap", "pairs"):
    del _Loader.yaml_constructors[f"{_TAG}{_kind}"]
