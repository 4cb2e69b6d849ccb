"""The check of every group of ranks, before any weight is loaded."""

import threading

import pytest
import torch.distributed as dist
from megatron.core import parallel_state

from mindspeed_rl_port.cluster.launch import ForkedCluster
from mindspeed_rl_port.engine import links, worker
from mindspeed_rl_port.errors import RunError
from simulator.cluster import SimulatedCluster
from simulator.ledger import LEDGER
from tests.support.device_cases import LOSS, batch, start_actor
from tests.support.simulated import Counted, simulated_config
from tests.support.tiny import TIMEOUT_S, Probe, make_config, model_folder


class WithoutWeights(Probe):
    def __init__(self, *args):
        worker.Engine = None
        self.plant_fault()
        super().__init__(*args)


class Permuting(WithoutWeights):
    def plant_fault(self):
        gather = dist.all_gather_into_tensor

        def permuted(output, own, group):
            gather(output, own, group=group)
            if group is parallel_state.get_tensor_model_parallel_group():
                output.copy_(output.flip(0))

        dist.all_gather_into_tensor = permuted


class Silent(WithoutWeights):
    def plant_fault(self):
        links.LIMIT_S = 1.0
        dist.batch_isend_irecv = lambda transfers: threading.Event().wait()


@pytest.mark.parametrize(
    ("faulty", "message"),
    [
        (Permuting, r"tensor-parallel group, ranks \[0, 1\]: an all-gather gave wrong values"),
        (Silent, r"world group, ranks \[0, 1\]: no answer in 1 s. Set GLOO_SOCKET_IFNAME"),
    ],
)
def test_a_faulty_link_is_named_before_weights_load(faulty, message):
    with ForkedCluster(TIMEOUT_S) as cluster, pytest.raises(RunError, match=message):
        start_actor(make_config(model_folder(), tp=2), cluster, faulty)


class SilentPairs(WithoutWeights):
    def plant_fault(self):
        links.LIMIT_S = 10.0
        dist.send = lambda *args: threading.Event().wait()


def test_an_interleaved_pipelines_own_connections_are_checked_too():
    config = make_config(model_folder(num_hidden_layers=4), pp=2, num_layers_per_virtual_pipeline_stage=1)
    with ForkedCluster(TIMEOUT_S) as cluster, pytest.raises(RunError, match=r"pipeline group.*no answer"):
        start_actor(config, cluster, SilentPairs)


def test_start_up_says_how_fast_each_group_is():
    with ForkedCluster(TIMEOUT_S) as cluster:
        actor = start_actor(make_config(model_folder(tie_word_embeddings=True), pp=2), cluster)
        bandwidths = actor.group.call_all("bandwidths")
    assert [list(own) for own in bandwidths] == [["world", "pipeline", "tied-embedding", "gradient-norm"]] * 2
    assert min(speed for own in bandwidths for speed in own.values()) > 0
    line = links.describe_links([{"world": 2e11, "pipeline": 5e9}, {"world": 1.5e11}])
    assert line.endswith("at the slowest: world 150, pipeline 5.")


class Forgetting(Counted):
    """Only what is used after the check counts as connected."""

    def __init__(self, *args):
        super().__init__(*args)
        LEDGER.communicators.clear()


@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 2, "sp": True, "pp": 2, "use_distributed_optimizer": True, "moe_aux_loss_coeff": 0.01},
        {"tp": 2, "sp": True, "cp": 2, "moe_tp_extend_ep": True},
    ],
    ids=["pipeline", "ring"],
)
def test_the_groups_that_are_checked_are_those_that_are_used(layout):
    """Each takes hundreds of MiB on a device, so an idle one must not connect."""
    config = simulated_config("npu", "qwen3_moe", {"tie_word_embeddings": True}, **layout)
    with SimulatedCluster("npu", TIMEOUT_S) as cluster:
        actor = start_actor(config, cluster, Forgetting)
        actor.update(batch(), LOSS, lr=1e-3)
        actor.group.call_all("sync_sampler")
        assert all(checked == used for checked, used in actor.group.call_all("groups"))
