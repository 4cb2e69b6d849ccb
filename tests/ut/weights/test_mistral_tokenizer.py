"""Mistral's folders have two tokenizers, and transformers prefers the one that needs mistral-common."""

import json
import shutil
from pathlib import Path

import pytest

from mindspeed_rl_port.weights.tokenizer import open_tokenizer
from simulator.tiny_tokenizer import save_tiny_tokenizer


def test_it_is_the_same_where_vllm_has_installed_mistral_common(tmp_path):
    package = Path(pytest.importorskip("mistral_common").__file__).parent
    save_tiny_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral"}))
    shutil.copy(min(package.glob("data/tekken*.json")), tmp_path / "tekken.json")
    tokenizer = open_tokenizer(str(tmp_path), trusted=False)
    assert tokenizer.chat_template == (tmp_path / "chat_template.jinja").read_text()
    assert tokenizer("a", add_special_tokens=False, return_offsets_mapping=True).offset_mapping == [(0, 1)]
