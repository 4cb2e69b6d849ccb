"""Only families/ knows one family from another."""

import ast
import re

import pytest

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.families import all_families, shape_of
from tests.support.paths import ROOT
from tests.support.tiny import FAMILIES

PACKAGE = ROOT / "mindspeed_rl_port"
LATENT = re.compile(r"(?i:latent)|MLA|(q|kv)_lora_rank|qk_\w*head_dim|v_head_dim")
ALLOWED = {
    "qwen3": {"config/schema/data.py", "data/templates.py"},  # the name of a prompt template
    "multi_latent_attention": {"compat/fixes.py"},  # Megatron's module, which it patches for every model
}


def family_knowledge(source):
    """Attributes, imports and one-word strings that tell families apart. Prose may name them."""
    names = {n for f in all_families().values() for n in (f.model_type, f.model_class, f.__name__)}
    for node in ast.walk(ast.parse(source)):
        words = [getattr(node, "attr", None), getattr(node, "value", None)]
        if isinstance(node, ast.ImportFrom):
            words = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute) and node.attr == "multi_latent_attention":
            words = [ast.unparse(node)]  # Megatron's flag, and not its module
        elif isinstance(node, ast.Compare) and re.search(r"model_type\W*$", ast.unparse(node.left)):
            yield ast.unparse(node)
        for word in words:
            if isinstance(word, str) and " " not in word and (word in names or LATENT.search(word)):
                yield word


def test_no_other_source_file_names_a_family_or_tests_for_latent_attention():
    files = [str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py")]
    found = {
        (file, word)
        for file in files
        if not file.startswith("families/")
        for word in family_knowledge((PACKAGE / file).read_text())
        if file not in ALLOWED.get(word, ())
    }
    assert len(files) > 100 and not found


@pytest.mark.parametrize(
    "line",
    [
        "name in ('llama', 'qwen2')",
        "hf.model_type == 'mistral'",
        "fields['model_type'] in OTHERS",
        "if config.multi_latent_attention: pass",
        "hasattr(hf, 'kv_lora_rank')",
        "from transformers import Qwen3ForCausalLM",
        "from mindspeed_rl_port.families.deepseek_v3 import GroupedExperts",
        "from megatron.core.transformer import MLATransformerConfig",
    ],
)
def test_the_search_finds(line):
    assert set(family_knowledge(line)) - ALLOWED.keys()


def test_every_family_has_a_tiny_model():
    assert FAMILIES.keys() == all_families().keys()


def test_the_sizes_of_an_unknown_family_are_not_guessed():
    with pytest.raises(UserError, match=r"model_type 'mixtral' is not supported. Use one of .*llama, "):
        shape_of({"model_type": "mixtral", "num_local_experts": 8})
