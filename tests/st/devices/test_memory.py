"""What offloading and the optimizer take on the simulated device and its host."""

from functools import partial

import pytest
import torch

from mindspeed_rl_port.devices import memory
from mindspeed_rl_port.engine.offload import PARTS
from mindspeed_rl_port.engine.optimizer import take_step
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.loops.launch import train
from simulator.cluster import SimulatedCluster
from simulator.ledger import LEDGER
from tests.support.device_cases import LOSS, batch, start_actor
from tests.support.recorded_run import read_rows, run_config
from tests.support.simulated import KINDS, Counted, simulated_config
from tests.support.tiny import TIMEOUT_S, actor_source

OFFLOAD = {f"offload_train_{part}": True for part in PARTS}


def pinned_over_offloaded(engine):
    tensor = torch.arange(2**20 + 2**18 + 12345.0).to(engine.device.place)  # just over a power of two
    host_copy, before = memory.HostCopy(engine.device.place), LEDGER.pinned.now
    for _ in range(2):
        host_copy.move_to_host([tensor])
        host_copy.move_to_device([tensor])
    assert torch.equal(tensor.cpu(), torch.arange(float(len(tensor))))
    return (LEDGER.pinned.now - before) / tensor.nbytes


def test_a_host_copy_pins_little_more_than_its_size():
    with SimulatedCluster("cuda", TIMEOUT_S) as cluster:
        (ratio,) = start_actor(simulated_config("cuda"), cluster).apply(pinned_over_offloaded)
    assert 1 <= ratio < 1.02


def test_a_offloaded_view_is_read_and_written_across_pieces(monkeypatch):
    monkeypatch.setattr(memory, "SMALLEST_PIECE", 8)
    base = torch.arange(55.0)
    view, host_copy = base[30:50], memory.HostCopy(base.device)
    host_copy.move_to_host([base])
    runs = list(host_copy.runs_of_values(view))
    assert [(start, values.tolist()[0], len(values)) for start, values in runs] == [
        (0, 30, 2),
        (2, 32, 16),
        (18, 48, 2),
    ]
    for _, values in runs:
        values.neg_()
    host_copy.move_to_device([base])
    assert base.tolist() == [-n if 30 <= n < 50 else n for n in range(55)]


class InSmallPieces(Counted):
    def __init__(self, *args):
        memory.SMALLEST_PIECE = 64
        super().__init__(*args)


@pytest.mark.parametrize("kind", KINDS)
def test_an_offloaded_and_swapped_run_resumes_bit_for_bit(tmp_path, kind):
    def weights_after(folder, *launches):
        for iterations in launches:
            run = {"device": kind, "bf16": True, "train_iters": iterations, "use_distributed_optimizer": True}
            run |= {"swap_optimizer": True, "swap_attention": True}
            generate = {"backend": "builtin", "sampling_config": {"max_tokens": 4}, **OFFLOAD}
            config = run_config(folder, "ray_grpo", run=run, sections={"generate_config": generate}, dp=2)
            with SimulatedCluster(kind, TIMEOUT_S) as cluster:
                train(config, cluster, InSmallPieces)
        assert min(row["actor/grad_norm"] for row in read_rows(folder / "run" / "metrics.jsonl")) > 0
        return (folder / "run" / "hf" / "model.safetensors").read_bytes()

    assert weights_after(tmp_path / "resumed", 1, 2) == weights_after(tmp_path / "whole", 2)


class Listing(Counted):
    def roles_on_the_device(self):
        weights = {name: next(each.engine.chunks[0].parameters()) for name, each in self.offloaders.items()}
        return {name for name, weight in weights.items() if weight.untyped_storage().nbytes()}


def test_an_offloaded_role_leaves_while_another_is_built_or_works():
    config = simulated_config("npu", generate=OFFLOAD, rl={"init_kl_coef": 0.1})
    with SimulatedCluster("npu", TIMEOUT_S) as cluster:
        roles = start_roles(config, dict.fromkeys(("actor", "ref"), actor_source(config)), cluster, Listing)
        present = partial(roles["actor"].group.call_all, "roles_on_the_device")
        assert present() == [{"ref"}]
        for name in ("actor", "ref"):
            roles[name].infer(batch())
            assert present() == [{name}]


def bytes_added_by_a_step(engine):
    LEDGER.allocated.reset_peak()
    take_step(engine.optimizer, engine.role, 1e-3)
    sizes = [4 * weight.numel() for chunk in engine.chunks for weight in chunk.parameters()]
    return LEDGER.allocated.peak - LEDGER.allocated.now, max(sizes)


def test_adam_on_ascend_holds_no_further_copy_of_all_weights():
    with SimulatedCluster("npu", TIMEOUT_S) as cluster:
        actor = start_actor(simulated_config("npu", model={"num_hidden_layers": 4}), cluster)
        actor.update(batch(), LOSS, lr=1e-3)
        actor.backward(batch(), LOSS)
        ((added, largest),) = actor.apply(bytes_added_by_a_step)
    assert added <= 3.1 * largest
