"""The manual stays true to the code. tests/st/commands/test_tutorial.py follows the tutorial."""

import re
import textwrap
from collections import Counter
from pathlib import Path

import pytest
import yaml

from mindspeed_rl_port.commands import COMMANDS, TOOLS
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.config.mindspeed.keys import FIELDS, KNOWN, SECTIONS, canonical, key_space
from mindspeed_rl_port.config.runtime_env import runtime_environment
from mindspeed_rl_port.config.unknown_keys import advice
from tests.support import key_reference
from tests.support.pages import DOCS, FENCE, PAGES, blocks, commands, file_name, prose
from tests.support.paths import ROOT

PACKAGE = ROOT / "mindspeed_rl_port"
LINK = re.compile(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)")
# What an example of a few keys leaves to the reader's own file.
REST = {
    "megatron_training": {"load": "model", "data_path": "train.jsonl", "valid_data_path": "valid.jsonl"},
    "rl_config": {"n_samples_per_prompt": 8},
}


def name_of(page):
    return str(page.relative_to(ROOT))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_its_heading():
    links = [(page, page.parent, *link) for page in PAGES for link in LINK.findall(prose(page))]
    for source in [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.yaml"), *(ROOT / "configs").rglob("*.yaml")]:
        links += [
            (source, ROOT, *link) for link in re.findall(r"(docs/\S+\.md)#?([\w-]*)", source.read_text())
        ]
    broken = []
    for page, folder, file, anchor in links:
        target = folder / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{name_of(page)}: {file}#{anchor}")
    assert not broken


def test_the_readme_leads_to_every_page():
    linked = {ROOT / file for file, _ in LINK.findall(prose(ROOT / "README.md"))}
    assert not set(DOCS.rglob("*.md")) - linked


def test_every_source_file_that_a_page_names_exists():
    named = {path for page in PAGES for path in re.findall(r"`(\w+/[\w/]+\.py)`", page.read_text())}
    homes = (ROOT, PACKAGE, PACKAGE / "config")
    assert named and not {path for path in named if not any((home / path).exists() for home in homes)}


def test_every_key_that_a_page_names_with_its_section_exists():
    place = re.compile(rf"(?<![\w./])({'|'.join(SECTIONS)})\.(\w+(?:\.\w+)*)")
    named = {found for page in PAGES for found in place.findall(page.read_text().replace(".jsonl", ""))}
    assert len(named) > 50
    for section, key in named:
        assert any(f"{known}.".startswith(f"{canonical(key)}.") for known in KNOWN[key_space(section)]), key


def test_the_reference_of_keys_is_current_and_whole():
    page = key_reference.PAGE.read_text()
    assert page == key_reference.render(), "run `python -m tests.support.key_reference`"
    tables, _, block_keys = page.partition("## Keys of a model block")
    listed = {*re.findall(r"^\| `([\w.]+)`", tables, re.M), *re.findall(r"`(\w+)`", block_keys)}
    missing = [key for space in FIELDS for key in FIELDS[space] if not listed & {key, f"{space}.{key}"}]
    assert not missing, "give each of these fields a docstring in config/schema/"


@pytest.fixture
def starter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SANDBOX_URL", "http://127.0.0.1:8080/run_code")
    assert main(["init", "."]) == 0
    Path("mcp_server.json").write_text(blocks(DOCS / "tools.md", "json")[0][1])


def example_as_config(text):
    """A tool file or a file of variables is checked through the key that names it."""
    example = yaml.safe_load(text)
    name = file_name(text) or "example.yaml"
    Path(name).write_text(text)
    if "tools" in example:
        example = {"rl_config": {"multi_turn_enable": True, "tool_config_path": name}}
    elif "env_vars" in example:
        example = {"rl_config": {"runtime_env_path": name}}
    elif file_name(text):
        return name
    whole = example | {section: keys | example.get(section, {}) for section, keys in REST.items()}
    Path("whole.yaml").write_text(yaml.safe_dump(whole))
    return "whole.yaml"


def checked(capsys, name, *overrides):
    assert main(["check", "--config-name", name, *overrides]) == 0, capsys.readouterr().err


@pytest.mark.usefixtures("starter")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "yaml")], ids=name_of)
def test_every_yaml_example_passes_check(page, capsys):
    for _, text in blocks(page, "yaml"):
        checked(capsys, config := example_as_config(text))
        if "env_vars" in text:
            assert runtime_environment(load_config(config))[0]


@pytest.mark.slow
@pytest.mark.usefixtures("starter")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh", "bash")], ids=name_of)
def test_the_config_of_every_command_passes_check(page, capsys):
    for _, text in blocks(page, "yaml"):
        example_as_config(text)
    for words in (words for _, text in blocks(page, "sh", "bash") for words in commands(text)):
        assert words[0] != "msrl" or words[1] in COMMANDS | TOOLS, words
        if "--config-name" in words and "--config-dir" not in words:
            name, *rest = words[words.index("--config-name") + 1 :]
            # The shell fills in `$...`, and an expert map is made by the command before.
            overrides = [word for word in rest if "=" in word and not re.search(r"\$|_map\.json", word)]
            checked(capsys, "config" if name == "NAME" else name, *overrides)


def test_every_python_example_compiles():
    for page in PAGES:
        for _, text in blocks(page, "python"):
            compile(text, name_of(page), "exec")


@pytest.mark.parametrize("page", ["from_verl.md", "from_trl.md"])
def test_the_tables_of_other_trainers_keys_agree_with_the_errors(page):
    table = prose(DOCS / page).partition("## Keys")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| (`.*?`) \| `(\S+)` \|", table, re.M)
    assert len(rows) > 30
    for theirs, ours in rows:
        for name in re.findall(r"`(\S+)`", theirs):
            assert ours.partition(".")[2] in advice(name), name  # a role's key may stand in two sections


def test_troubleshooting_quotes_real_messages():
    """`...` stands for what a message fills in."""
    source = "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    source = re.sub(r'"\n +f?"', "", source)  # joins the lines of one string
    quoted = re.findall(r"^\| `([^`]+)` \|", prose(DOCS / "troubleshooting.md"), re.M)
    assert len(quoted) > 30
    assert not [part for message in quoted for part in message.split("...") if part.strip() not in source]


def facts(section):
    """What a translation must keep. Links within the page are only counted, since headings differ."""
    text = FENCE.sub("", section)
    return {
        "commands": [words for _, block in FENCE.findall(section) for words in commands(block)],
        "keys": Counter(re.findall(r"`([^`]+)`", text)),
        "figures": re.findall(r"\d+(?:\.\d+)*", re.sub(r"`[^`]+`|\]\([^)]*\)", "", text)),
        "links": [file and f"{file.replace('.zh', '')}#{anchor}" for file, anchor in LINK.findall(text)],
        "rows": len(re.findall(r"^[|-]", text, re.M)),
    }


@pytest.mark.parametrize("chinese", [page for page in PAGES if page.stem.endswith(".zh")], ids=name_of)
def test_a_chinese_page_has_the_commands_keys_figures_and_links_of_the_english_one(chinese):
    english = chinese.with_name(chinese.name.replace(".zh", ""))
    sections = (re.split(r"^##+ ", page.read_text(), flags=re.M) for page in (english, chinese))
    for original, translation in zip(*sections, strict=True):
        assert facts(translation) == facts(original), original.splitlines()[0]


def test_the_architecture_page_shows_the_real_loop_and_every_folder():
    page = (ROOT / "docs/architecture.md").read_text()
    loop = re.search(r"(?s)```python\n(.*?)```", page)[1]
    assert textwrap.indent(loop, " " * 8) in (PACKAGE / "loops/on_policy.py").read_text()
    layers = re.search(r"(?s)```text\n(.*?)```", page)[1]
    assert set(re.findall(r"(\w+)/", layers)) == {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
