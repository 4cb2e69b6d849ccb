"""GLM and Kimi, from tiny folders that are laid out as the published ones are."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.weights.tokenizer import open_tokenizer
from tests.support.recorded_run import record, run_config
from tests.support.tiny import actor_source, assert_matches, make_config, model_folder, tiny_fields

slow = pytest.mark.slow
OLDER = {"rope_scaling": None, "rope_theta": 1000000, "num_nextn_predict_layers": 1, "torch_dtype": "float32"}
YARN = {
    "type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 1.0,
    "beta_slow": 1.0,
}
# What each config.json has beside its sizes, in transformers 4's spellings.
PUBLISHED = {
    "glm4_moe": OLDER | {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1},
    "glm4_moe_lite": OLDER
    | {"partial_rotary_factor": 1.0, "first_k_dense_replace": 1, "topk_method": "noaux_tc"},
    "kimi_k2": {
        **OLDER,
        "architectures": ["DeepseekV3ForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
        "num_nextn_predict_layers": 0,
        "rope_theta": 50000.0,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "seq_aux": True,
        "aux_loss_alpha": 0.001,
    },
}
FAMILIES = ["glm4_moe_lite", *(pytest.param(family, marks=slow) for family in ("glm4_moe", "kimi_k2"))]


def published(tmp_path, family, **changes):
    """Returns the folder, and the tensors of the model proper."""
    dense = {name: value for name, value in changes.items() if name == "first_k_dense_replace"}
    folder = shutil.copytree(model_folder(family, num_hidden_layers=3, **dense), tmp_path / "model")
    fields = tiny_fields(family, num_hidden_layers=3) | PUBLISHED[family] | changes
    fields.pop("rope_parameters", None)
    (folder / "config.json").write_text(json.dumps(fields))
    tensors = load_file(folder / "model.safetensors")
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    if fields["num_nextn_predict_layers"]:
        last = {
            n.replace(".2.", ".3.", 1): t.clone()
            for n, t in tensors.items()
            if n.startswith("model.layers.2.")
        }
        names = ("eh_proj", "enorm", "hnorm", "embed_tokens", "shared_head.head", "shared_head.norm")
        extra = last | {f"model.layers.3.{name}.weight": torch.ones(2) for name in names}
    save_file(tensors | extra, folder / "model.safetensors", {"format": "pt"})
    return folder, tensors


@pytest.mark.parametrize("family", FAMILIES)
def test_import_then_export_is_bit_identical_and_opens_in_transformers(tmp_path, family):
    folder, tensors = published(tmp_path, family)
    record(run_config(tmp_path, "sft", model=folder, run={"train_iters": 0}, tp=2, sp=True))
    exported = load_file(tmp_path / "run/hf/model.safetensors")
    assert exported.keys() == tensors.keys() and all(torch.equal(exported[n], t) for n, t in tensors.items())
    fields = json.loads((tmp_path / "run/hf/config.json").read_text())
    assert fields["num_nextn_predict_layers"] == 0 and "auto_map" not in fields
    assert fields["model_type"] == family.replace("kimi_k2", "deepseek_v3")
    assert fields["first_k_dense_replace"] == 1 and fields["rope_theta"] == PUBLISHED[family]["rope_theta"]
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run/hf", output_loading_info=True)
    assert not any(report.values())
    # transformers' own reading of the input, which needs Kimi's type changed as Moonshot advises
    (folder / "config.json").write_text(
        (folder / "config.json").read_text().replace("kimi_k2", "deepseek_v3")
    )
    given, ids = type(model).from_pretrained(folder), torch.arange(40)[None]
    assert torch.equal(model(ids).logits, given(ids).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_published_form_matches_transformers(tmp_path, family):
    folder, _ = published(tmp_path, family)
    notices = actor_source(make_config(folder)).notices
    assert ("multi-token-prediction layer is skipped" in str(notices)) == (family != "kimi_k2")
    assert_matches(folder, updates=1)


def test_flash_takes_its_dense_layers_from_either_field(tmp_path):
    folder, _ = published(tmp_path, "glm4_moe_lite", first_k_dense_replace=2)
    by_number = actor_source(make_config(folder)).config
    fields = json.loads((folder / "config.json").read_text())
    del fields["first_k_dense_replace"]
    (folder / "config.json").write_text(
        json.dumps(fields | {"mlp_layer_types": ["dense", "dense", "sparse"]})
    )
    for config in (by_number, actor_source(make_config(folder)).config):
        assert (config.first_k_dense_replace, config.mlp_layer_types) == (2, ["dense", "dense", "sparse"])


def compressed(form):
    ignored = [f"model.layers.{layer}.input_layernorm" for layer in range(92)]
    return {"quantization_config": {"quant_method": "compressed-tensors", "format": form, "ignore": ignored}}


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("glm4_moe", compressed("float-quantized"), "compressed-tensors, float-quantized.*in bf16"),
        ("kimi_k2", compressed("pack-quantized"), "compressed-tensors, pack-quantized.*in bf16"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "mlp_layer_types"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("glm4_moe_lite", {"num_nextn_predict_layers": 1, "num_hidden_layers": 2}, "holds model.layers.3."),
        ("kimi_k2", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("kimi_k2", {"model_type": "kimi_k25"}, "model_type 'kimi_k25' is not supported"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name(tmp_path, family, changes, named):
    with pytest.raises(UserError, match=named) as refusal:
        actor_source(make_config(published(tmp_path, family, **changes)[0]))
    assert len(str(refusal.value)) < 600


def test_kimis_block_fp8_is_read_as_bf16(tmp_path):
    fp8 = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    folder, tensors = published(tmp_path, "kimi_k2", quantization_config=fp8)
    narrow = {name: (4 * t).to(torch.float8_e4m3fn) for name, t in tensors.items() if "_proj" in name}
    scales = {f"{name}_scale_inv": torch.full((1, 1), 0.25) for name in narrow}
    save_file(tensors | narrow | scales, folder / "model.safetensors")
    read = actor_source(make_config(folder)).reader()
    assert all(torch.equal(read(name, ()), t.bfloat16() / 4) for name, t in narrow.items())


TOKENIZER = """
{imports}
from transformers.tokenization_utils import PreTrainedTokenizer

class Ranks(PreTrainedTokenizer):
    vocab_files_names = {{"vocab_file": "tiktoken.model"}}

    def __init__(self, vocab_file, **named):
        self.pieces = open(vocab_file).read().split("|")
        super().__init__(**named)

    vocab_size = property(lambda self: len(self.pieces))
    get_vocab = lambda self: {{piece: number for number, piece in enumerate(self.pieces)}}
    _tokenize = lambda self, text, **named: list(text)
    _convert_token_to_id = lambda self, token: self.get_vocab().get(token, 0)
    _convert_id_to_token = lambda self, number: self.pieces[number % len(self.pieces)]
    convert_tokens_to_string = lambda self, tokens: "".join(tokens)
"""


def with_own_tokenizer(tmp_path, imports=""):
    """Like Kimi's, it is a Python file and a tiktoken.model, with no tokenizer.json."""
    folder, _ = published(tmp_path, "kimi_k2", auto_map={})
    for path in (*folder.glob("tokenizer*"), *folder.glob("*.jinja")):
        path.unlink()
    (folder / "tiktoken.model").write_text(
        "|".join(["?", "[BOS]", "[EOS]", *"abcdefghijklmnopqrstuvwxyz 12+"])
    )
    (folder / "tokenization_ranks.py").write_text(TOKENIZER.format(imports=imports))
    settings = {"tokenizer_class": "Ranks", "auto_map": {"AutoTokenizer": ["tokenization_ranks.Ranks", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"eos_token": "[EOS]"}))
    return folder


@pytest.mark.parametrize(
    ("trusted", "imports", "named"),
    [
        (False, "", "generate_config.trust_remote_code=true"),
        (True, "import a_package_that_is_absent", "a_package_that_is_absent.*Install what its code imports"),
        (True, "from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode", "a newer revision"),
    ],
)
def test_a_tokenizer_that_is_code_says_what_it_needs(tmp_path, trusted, imports, named):
    with pytest.raises(UserError, match=f"(?s){named}"):
        open_tokenizer(str(with_own_tokenizer(tmp_path, imports)), trusted)


@slow
def test_kimi_trains_with_its_own_tokenizer_and_exports_it(tmp_path):
    generate = {"trust_remote_code": True, "sampling_config": {"max_tokens": 10, "stop": ["zz"]}}
    folder = with_own_tokenizer(tmp_path)
    run = record(run_config(tmp_path, "ray_grpo", model=folder, sections={"generate_config": generate}, dp=2))
    assert run.metrics[1]["rollout/logprob_gap"] < 1e-4
    exported = AutoTokenizer.from_pretrained(tmp_path / "run/hf", trust_remote_code=True)
    assert type(exported).__name__ == "Ranks" and exported.encode("abc", add_special_tokens=False) == [
        3,
        4,
        5,
    ]
