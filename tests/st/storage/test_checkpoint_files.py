"""The stored format. The fixtures are never written again: every release must resume them."""

import io
import pickle
import shutil

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from mindspeed_rl_port.cluster.forked import ForkedGroup
from mindspeed_rl_port.commands.main import main
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.devices.cpu import patch_for_cpu
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.storage.checkpoints import find_checkpoint
from mindspeed_rl_port.weights.torch_dist import ShardedFiles
from tests.support.paths import FIXTURES
from tests.support.recorded_run import read_rows
from tests.support.resumable import run, weights

FIXTURE = FIXTURES / "format_1"
SECOND = "checkpoints/iter_0000002"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_each_format_resumes_to_the_weights_of_the_unbroken_run(folder, stored):
    """One run, written at TP 2. Its model, data and config are in `format_1`."""
    shutil.rmtree(folder / "dpo")
    shutil.copytree(FIXTURE.with_name(stored) / "dpo", folder / "dpo")
    before = weights(folder / "dpo")
    run(load_config("dpo", folder))
    found = load_file(folder / "dpo/hf/model.safetensors")
    for name, expected in load_file(folder / "dpo_iteration_3.safetensors").items():
        assert (found[name] - expected).norm() <= 1e-4 * (expected - before[name]).norm(), name


def test_format_1_resumes_a_critic_the_kl_control_and_the_data_position(folder):
    run(load_config("ppo", folder))
    rows = read_rows(folder / "ppo/metrics.jsonl")
    assert [row["iteration"] for row in rows] == [1, 2, 3]
    assert rows[2]["actor/kl_coef"] == pytest.approx(0.1 * (1 - 0.2 * 4 / 10) ** 2)
    state = find_checkpoint(folder / "ppo").state
    assert (state["optimizer_steps"], state["trainer"]["position"]) == ({"actor": 3, "critic": 3}, 6)


def test_format_3_goes_on_with_its_half_written_responses(folder):
    shutil.copytree(FIXTURE.with_name("format_3"), folder, dirs_exist_ok=True)
    run(load_config("stale", folder))
    rows = [row for path in sorted(folder.glob("stale/rollouts/*")) for row in read_rows(path)]
    assert sorted(row["position"] for row in rows) == sorted([*range(6)] * 2)
    begun = [row for row in rows if row["position"] in (1, 2)]
    assert sorted(row["versions"].count(0) for row in begun) == [15, 28, 48, 48]
    assert sum(len(row["versions"]) > 48 for row in begun) == 2


def test_format_4_keeps_the_saved_routes_and_the_vision_tower(folder):
    shutil.copytree(FIXTURE.with_name("format_4"), folder, dirs_exist_ok=True)
    run(load_config("hybrid", folder))
    second = read_rows(folder / "hybrid/rollouts/iter_0000002.jsonl")
    assert sorted(row["versions"] for row in second) == [[0] * length for length in (2, 4, 7, 20)]
    assert "routing/differing_tokens" in read_rows(folder / "hybrid/metrics.jsonl")[1]
    given, exported = (
        load_file(folder / name / "model.safetensors") for name in ("hybrid_model", "hybrid/hf")
    )
    carried = [name for name in given if name.startswith(("model.visual.", "mtp."))]
    assert exported.keys() == given.keys() and len(carried) > 2
    assert all(torch.equal(exported[name], given[name]) for name in carried)


class MegatronReader:
    def __init__(self, rank, world_size, init_method):
        patch_for_cpu()
        dist.init_process_group("gloo", init_method, rank=rank, world_size=world_size)

    def read(self, folder):
        return dist_checkpointing.load_plain_tensors(str(folder))

    def close(self):
        dist.destroy_process_group()


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_megatron_reads_the_same_tensors(stored):
    actor = FIXTURE.with_name(stored) / "dpo" / SECOND / "actor"
    with ForkedGroup(MegatronReader, 1) as group:
        (theirs,) = group.call_all("read", actor)
    ours = ShardedFiles(actor)
    assert len(theirs) == 3 * len(ours.shapes)
    assert all(torch.equal(tensor, ours.read(name, ())) for name, tensor in theirs.items())


@pytest.mark.parametrize(
    ("source", "kind"),
    [("dpo", AutoModelForCausalLM), (f"ppo/{SECOND}/critic", AutoModelForSequenceClassification)],
)
def test_export_needs_only_the_checkpoint(folder, source, kind):
    shutil.rmtree(folder / "model")
    assert main(["export", source, "out"]) == 0
    model, info = kind.from_pretrained(folder / "out", output_loading_info=True)
    assert not any(info.values())
    stored = weights(folder / source[:3], "critic" if "critic" in source else "actor")
    assert all(torch.equal(model.state_dict()[name], tensor) for name, tensor in stored.items())
    assert AutoTokenizer.from_pretrained(folder / "out").chat_template
    assert not [file for file in (folder / "out").iterdir() if file.suffix in (".distcp", ".pt", "")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "out"], "holds no checkpoint"),
        (["dpo", "model"], "not an empty folder"),
        (["dpo", "out", "--best"], "evaluated checkpoint"),
    ],
)
def test_export_explains_a_mistake(folder, capsys, arguments, message):
    assert main(["export", *arguments]) == 2
    assert message in capsys.readouterr().err


class Touch:
    def __reduce__(self):
        return open, ("touched", "w")


@pytest.mark.parametrize("damage", ["code in metadata", "code in a tensor", "outside", "hole", "noise"])
def test_a_checkpoint_runs_no_code_and_damage_is_an_error(folder, damage):
    actor = folder / "dpo" / SECOND / "actor"
    metadata = pickle.loads((actor / ".metadata").read_bytes())
    place = next(p for index, p in metadata.storage_data.items() if index.fqn == "model.embed_tokens.weight")
    if damage == "code in a tensor":
        torch.save(Touch(), block := io.BytesIO())
        place.relative_path, place.offset = "block", 0
        place.length = (actor / "block").write_bytes(block.getvalue())
    elif damage == "outside":
        place.relative_path = f"../actor/{place.relative_path}"
    elif damage == "hole":
        metadata.state_dict_metadata["model.embed_tokens.weight"].chunks.pop()
    content = pickle.dumps(Touch() if damage == "code in metadata" else metadata)
    (actor / ".metadata").write_bytes(content[:99] if damage == "noise" else content)
    with pytest.raises(UserError, match="cannot be read"):
        ShardedFiles(actor).read("model.embed_tokens.weight", ())
    assert not (folder / "touched").exists()
