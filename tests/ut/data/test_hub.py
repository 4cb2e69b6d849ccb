"""Models and data sets on the hub, through its real client."""

import io
import json
import shutil

import pyarrow
import pyarrow.parquet
import pytest

from mindspeed_rl_port.config.load import config_from_dict
from mindspeed_rl_port.data.row_source import RowSource
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.run import pins
from mindspeed_rl_port.weights.locations import SMALL_FILES, locate
from mindspeed_rl_port.weights.opening import describe, open_source
from tests.support.mock_hub import mock_hub, stall, use_cache
from tests.support.tiny import make_config, model_folder

CARD = """---
license: mit
configs:
- config_name: main
  data_files:
  - {split: train, path: a/first-*}
  - {split: test, path: [a/second-*]}
- config_name: socratic
  data_files: b/*
---
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as server:
        yield server


def files(*names, card=None):
    """Each file holds one row, whose answer is the file's name."""

    def content(name):
        rows, sink = [{"question": "q", "answer": name}], io.BytesIO()
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
        return sink.getvalue() if name.endswith(".parquet") else json.dumps(rows)

    return {name: content(name) for name in names} | ({"README.md": card} if card else {})


def card(*configs):
    return "---\nconfigs:\n" + "".join(f"- {json.dumps(config)}\n" for config in configs) + "---\n"


def read(source, notes=None):
    note = ([] if notes is None else notes).append
    return [row.values["answer"] for row in RowSource(str(source), (), note)]


def test_a_data_set_gives_only_its_card_and_the_split(hub):
    hub.push("maths/sums", files("a/first-0.json", "a/second-[0].json", "b/x.json", "sums.py", card=CARD))
    assert read("maths/sums:main:test") == ["a/second-[0].json"]
    assert {file for _, file in hub.asked("resolve")} == {"README.md", "a/second-[0].json"}
    assert read("maths/sums:socratic") == ["b/x.json"]
    with pytest.raises(UserError, match=r"subsets main, socratic\. Name one, as in maths/sums:main"):
        read("maths/sums")
    with pytest.raises(UserError, match=r"the hub gives no data set maths/typo .*Repository Not Found"):
        read("maths/typo:main")
    with pytest.raises(UserError, match=r"There is no .*/maths/typo\.jsonl\. Name a file"):
        read("maths/typo.jsonl")


@pytest.mark.parametrize("has_listing", [True, False])
def test_a_hub_that_never_answers_gives_way_to_the_cache(hub, tmp_path, monkeypatch, has_listing):
    commit, notes = hub.push("maths/sums", files("a.json", "b.json")), []
    hub.push("lab/model", {"config.json": "{}"})
    folder, rows = locate("lab/model", SMALL_FILES), read("maths/sums")
    if not has_listing:  # as older clients leave it
        copy = shutil.copytree(tmp_path / "cache", tmp_path / "old", ignore=shutil.ignore_patterns("trees"))
        folder = copy / folder.relative_to(tmp_path / "cache")
        use_cache(copy, monkeypatch)
    stall(hub, monkeypatch)
    assert (locate("lab/model", SMALL_FILES), read("maths/sums", notes)) == (folder, rows)
    assert not hub.waited_out and len(hub.requests) == 2
    assert f"from the cache, at commit {commit}" in notes[0]
    assert ("never fetched go unnoticed" in notes[-1]) != has_listing
    with pytest.raises(UserError, match=r"not a model that the hub gives us \(.*timed out"):
        locate("lab/other", SMALL_FILES)


def test_a_cache_serves_a_node_that_has_no_token(hub):
    hub.push("lab/private", {"config.json": "{}"})
    folder = locate("lab/private", SMALL_FILES)
    hub.refs.clear()
    assert locate("lab/private", SMALL_FILES) == folder


def test_a_mirror_that_names_a_commit_that_it_lacks_is_read_at_the_one_that_it_holds(hub):
    commit = hub.push("lab/both", {"config.json": "1", **files("a.json", card="A card.")})
    hub.announced = "f" * 40
    folder = locate("lab/both", SMALL_FILES)
    assert (folder.name, (folder / "config.json").read_text()) == (commit, "1")
    hub.push("lab/rows", files("a.json", card="A card."))
    assert read("lab/rows") == ["a.json"]


def test_a_half_downloaded_data_set_is_refused_or_completed(hub, tmp_path, monkeypatch):
    hub.push("maths/sums", files("algebra.json", "geometry.json"))
    read("maths/sums")
    next(tmp_path.rglob("snapshots/*/geometry.json")).unlink()
    with monkeypatch.context() as offline:
        stall(hub, offline)
        with pytest.raises(UserError, match="its copy in the cache is incomplete"):
            read("maths/sums")
    hub.stalls = False
    assert read("maths/sums") == ["algebra.json", "geometry.json"]


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("*.jsonl", ["a.jsonl"]),
        ("data/*", ["data/b.jsonl"]),
        ("data/**/*.jsonl", ["data/b.jsonl", "data/more/c.jsonl"]),
        ("data/**.jsonl", ["data/b.jsonl", "data/more/c.jsonl"]),
        ("data/**", ["data/b.jsonl", "data/more/c.jsonl"]),
        ("./*/[bt]*.jsonl", ["data/b.jsonl", "raw/test.jsonl"]),
    ],
)
def test_a_cards_patterns_are_path_globs(hub, pattern, chosen):
    names = ("a.jsonl", "raw/test.jsonl", "data/b.jsonl", "data/more/c.jsonl")
    hub.push("maths/sums", files(*names, card=card({"config_name": "default", "data_files": pattern})))
    assert read("maths/sums") == chosen


def test_a_file_that_the_card_names_may_not_be_missing(tmp_path):
    config = {"config_name": "default", "data_files": ["a.json", "b.json"]}
    for name, content in files("a.json", card=card(config)).items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=r"Cannot read .*b\.json"):
        read(tmp_path)


def test_a_config_may_name_only_a_folder(hub):
    configs = card(
        {"config_name": "easy", "data_dir": "v1"},
        {"config_name": "hard", "data_dir": "./eval_v2/", "default": True},
    )
    hub.push("maths/sums", files("v1/a.json", "eval_v2/train.json", "eval_v2/test.json", card=configs))
    assert read("maths/sums") == ["eval_v2/train.json"]
    assert read("maths/sums:hard:test") == ["eval_v2/test.json"]
    assert read("maths/sums:easy") == ["v1/a.json"]


def test_a_gated_repository_says_why_and_what_to_do(hub):
    hub.push("lab/closed", {"config.json": "{}", **files("a.json")})
    hub.gated.add("lab/closed")
    for fetch in (read, lambda name: locate(name, SMALL_FILES)):
        with pytest.raises(UserError, match=r"gated repo.*lab/closed is restricted.*HF_TOKEN"):
            fetch("lab/closed")


def test_a_revision_can_be_named(hub):
    first = hub.push("lab/both", {"config.json": "1", **files("old/test.json")}, "v1.0")
    hub.push("lab/both", {"config.json": "2", **files("new/test.json")}, "refs/pr/3")
    for revision, config, rows in (("v1.0", "1", "old"), (first, "1", "old"), ("refs/pr/3", "2", "new")):
        assert (locate(f"lab/both@{revision}", SMALL_FILES) / "config.json").read_text() == config
        assert read(f"lab/both@{revision}:{rows}:test") == [f"{rows}/test.json"]
    with pytest.raises(UserError, match="it has no revision v9"):
        read("lab/both@v9")


def test_a_data_set_with_only_a_script_is_read_from_the_hubs_conversion(hub):
    hub.push("maths/sums", {"sums.py": "raise SystemExit", "dataset_infos.json": "{}"})
    with pytest.raises(UserError, match="holds no data file"):
        read("maths/sums")
    names = [f"main/{split}/0000.parquet" for split in ("train", "train_gen", "test")]
    hub.push("maths/sums", files(*names), "refs/convert/parquet")
    assert read("maths/sums", notes := []) == names[:1]
    assert "refs/convert/parquet" in notes[0]
    assert read("maths/sums:main:test") == read("maths/sums@refs/convert/parquet:test") == names[2:]
    assert "sums.py" not in {file for _, file in hub.asked("resolve")}


def test_every_rank_reads_the_commit_that_the_controller_opened(hub, tmp_path, monkeypatch):
    def first_row(source):
        return source.reader()("model.embed_tokens.weight", (slice(0, 1),)).tolist()

    commit = hub.push("lab/model", model_folder("qwen3", 0))
    config = make_config("lab/model")
    role = config.actor
    source = open_source("actor", role, describe("actor", role)[0], config.run)
    expected = first_row(source)
    hub.push("lab/model", model_folder("qwen3", 1))
    hub.requests.clear()
    assert (first_row(source), hub.requests) == (expected, [])
    use_cache(tmp_path / "another node", monkeypatch)
    assert first_row(source) == expected
    assert {revision for _, revision, _ in hub.requests} == {commit}
    assert first_row(open_source("actor", role, describe("actor", role)[0], config.run)) != expected


def test_a_model_and_a_data_set_of_one_name_keep_their_own_commits(tmp_path, monkeypatch):
    monkeypatch.setattr(pins, "pin_model", lambda name, note: f"{name}@{'a' * 40}")
    monkeypatch.setattr(pins, "pin_data_set", lambda name, note: f"{name}@{'b' * 40}")
    monkeypatch.setattr(pins, "locate", lambda name, patterns: tmp_path)  # which holds no adapter
    run = {"load": "lab/limo", "data_path": "lab/limo", "save": str(tmp_path)}
    config, _ = pins.pin_inputs(config_from_dict({"megatron_training": run}, "dpo"), None, print)
    assert config.actor.load == config.actor.tokenizer_name_or_path == f"lab/limo@{'a' * 40}"
    assert (config.roles["ref"].load, config.data.data_path) == (config.actor.load, f"lab/limo@{'b' * 40}")
