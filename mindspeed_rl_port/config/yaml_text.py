"""YAML as editors save it, read within limits. Tags that would build objects are refused.

`OmegaConf.load` cannot do this job. It reads `0123` as 83 and a folder called `2024_01` as 202401, refuses
tabs and every encoding but UTF-8, and writes out aliases without a limit.
"""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

MOST_BYTES = 2**18
MOST_DEPTH = 32
MOST_VALUES = 10_000  # with every alias written out
_TEXT_KEYS = re.compile(
    r"load|save|ref_model|input|output_prefix|system_prompt|.*_(path|dir|project|exp_name)"
)
_TAG = "tag:yaml.org,2002:"


def holds_text(key: str) -> bool:
    return bool(_TEXT_KEYS.fullmatch(key.replace("-", "_")))


def read_text(file: Path) -> str:
    """Bytes that are not Unicode become U+FFFD, which is harmless in a comment and refused in a value.

    No code page is guessed: from a config's few words, charset_normalizer often takes GBK for cp1252.
    """
    with file.open("rb") as stream:
        content = stream.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is over the limit of {MOST_BYTES // 1024} KiB.")
    return content.decode(json.detect_encoding(content), "replace")  # YAML has JSON's rule for this


def parse(text: str, name: str) -> Any:
    """Raises yaml.YAMLError or ValueError."""
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")
    # Text pasted from a web page has no-break spaces in its indents and after its keys.
    text = re.sub(r"(?m)^[-\xa0 ]*([\w-]+:\xa0)?", lambda start: start[0].replace("\xa0", " "), text)
    try:
        documents = _Loader(text).documents(name)
    except yaml.scanner.ScannerError as error:
        # Tabs mean what they look like, unless other lines are indented with spaces.
        if len(set("".join(re.findall(r"(?m)^[ \t]+(?=[^\s#])", text)))) > 1:
            raise ValueError(f"{error}\nIt is indented with both tabs and spaces. Use spaces only.") from None
        documents = _Loader(text.replace("\t", " ")).documents(name)
    if len(documents) > 1:
        raise ValueError("it holds several documents. Remove the `---` between them.")
    return documents[0] if documents else None


def map_texts(node: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A copy with `change(key, text)` in place of each text. A list's items have the list's key."""
    if isinstance(node, dict):
        return {name: map_texts(item, change, name) for name, item in node.items()}
    if isinstance(node, list | tuple):
        return [map_texts(item, change, key) for item in node]
    return change(key, node) if isinstance(node, str) else node


def escaped(text: str) -> str:
    """A backslash is special only where it leads up to `${`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _refuse(problem: str, mark: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _written_out(node: yaml.Node, depth: int = 1) -> Iterator[yaml.Node]:
    """Every node, once for each alias that leads to it."""
    if depth > MOST_DEPTH:
        raise RecursionError
    yield node
    for item in node.value if isinstance(node, yaml.CollectionNode) else ():
        for child in item if isinstance(item, tuple) else [item]:
            yield from _written_out(child, depth + 1)


class _Loader(yaml.SafeLoader):
    def documents(self, name: str) -> list[Any]:
        self.name, documents = name, []
        try:
            while self.check_data():
                documents.append(self.get_data())
        except LookupError:  # how PyYAML meets `!!bool maybe`
            raise _refuse("a value does not suit its tag", self.get_mark()) from None
        except RecursionError:
            message = f"{name} refers to itself, or is past the limit of {MOST_DEPTH} levels."
            raise ValueError(message) from None
        return [document for document in documents if document is not None]

    def construct_document(self, node: yaml.Node) -> Any:
        values = 0
        for inner in _written_out(node):
            if (values := values + 1 + len(inner.value) // 100) > MOST_VALUES:  # long text counts for more
                problem = f"with aliases written out, it is over the limit of {MOST_VALUES} values"
                raise _refuse(problem, inner.start_mark)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode) or key.tag == f"{_TAG}merge":
                continue
            if (spelling := key.value.replace("-", "_")) in seen:
                raise _refuse(f"found duplicate key {key.value}", key.start_mark)
            seen.add(spelling)
            for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if holds_text(key.value) and item.tag in (f"{_TAG}int", f"{_TAG}float"):
                    item.tag = f"{_TAG}str"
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


_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")  # YAML 1.1 reads 1e-6 as text
_Loader.add_implicit_resolver(f"{_TAG}float", _EXPONENT, list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", _Loader.construct_decimal)
for _kind in ("str", "timestamp", "value"):
    _Loader.add_constructor(f"{_TAG}{_kind}", _Loader.construct_text)
for _kind in ("binary", "set", "omap", "pairs"):
    del _Loader.yaml_constructors[f"{_TAG}{_kind}"]
