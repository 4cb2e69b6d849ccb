"""An export has the tokenizer's own files, so whatever opened those opens it."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.weights.tokenizer_files import tokenizer_files
from simulator.tiny_tokenizer import CHATML, save_tiny_tokenizer
from tests.support.paths import FIXTURES

SETTINGS = "tokenizer_config.json"
OWN_CODE = """from .parts import NAME
from transformers import PreTrainedTokenizerFast

class Own(PreTrainedTokenizerFast):
    own_name = NAME
"""


@pytest.fixture
def given(tmp_path):
    """A base model's tokenizer, as transformers 4 saved it."""
    folder = tmp_path / "given"
    save_tiny_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    end = {"content": "<|endoftext|>", "special": True}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML}
    settings |= {"eos_token": end | {"__type": "AddedToken"}, "additional_special_tokens": ["<|im_start|>"]}
    (folder / SETTINGS).write_text(json.dumps(settings))
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": end}))
    (folder / "vocab.json").write_text("{}")
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return folder


def reopened(tokenizer, folder, **options):
    for name, content in tokenizer_files(tokenizer).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return AutoTokenizer.from_pretrained(folder, **options)


def test_the_files_are_those_that_were_given(given):
    expected = {file.name: file.read_bytes() for file in given.iterdir()}
    for other in ("model.safetensors", "trainer_state.json", "train.py"):
        (given / other).touch()
    assert tokenizer_files(AutoTokenizer.from_pretrained(given)) == expected


def test_a_changed_end_token_and_template_are_carried(given, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(given)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", "{{ messages[0].content }}"
    exported = reopened(tokenizer, tmp_path / "export")
    assert (exported.eos_token, exported.chat_template) == ("<|im_end|>", "{{ messages[0].content }}")
    assert exported.get_vocab() == tokenizer.get_vocab()


def test_named_templates_are_carried(given, tmp_path):
    (given / "additional_chat_templates").mkdir()
    (given / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (given / "chat_template.jinja").write_text("plain")
    exported = reopened(AutoTokenizer.from_pretrained(given), tmp_path / "export")
    assert exported.chat_template == {"default": "plain", "tool_use": "tools"}


def test_a_tokenizer_in_python_takes_its_code_along(given, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    (given / "own.py").write_text(OWN_CODE)
    (given / "parts.py").write_text("NAME = 'mine'")
    settings = json.loads((given / SETTINGS).read_text()) | {"auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (given / SETTINGS).write_text(json.dumps(settings))
    tokenizer = AutoTokenizer.from_pretrained(given, trust_remote_code=True)
    assert reopened(tokenizer, tmp_path / "export", trust_remote_code=True).own_name == "mine"


def test_a_checkpoint_of_the_first_release_is_exported_in_the_older_spellings(tmp_path):
    run = shutil.copytree(FIXTURES / "format_1/dpo", tmp_path / "run")
    stored = max(run.glob("checkpoints/*/actor"))
    assert main(["export", str(stored), str(tmp_path / "export")]) == 0
    before, after = (json.loads((folder / SETTINGS).read_text()) for folder in (stored, tmp_path / "export"))
    assert (before["tokenizer_class"], after["tokenizer_class"]) == (
        "TokenizersBackend",
        "PreTrainedTokenizerFast",
    )
    first, exported = map(AutoTokenizer.from_pretrained, (stored, tmp_path / "export"))
    assert (exported("a b")["input_ids"], exported.eos_token) == (first("a b")["input_ids"], first.eos_token)
