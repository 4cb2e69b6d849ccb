"""Tiny runs on the simulated device."""

import warnings

import torch

from mindspeed_rl_port.devices import cuda, npu
from mindspeed_rl_port.verify.compare import compare, ragged_batch
from mindspeed_rl_port.verify.forest import forest_batch
from simulator.cluster import SimulatedCluster
from simulator.ledger import LEDGER
from simulator.vendors import flash, transformer_engine
from tests.support.device_cases import LOSS, batch, start_actor
from tests.support.tiny import GROUPS, TIMEOUT_S, VOCAB, Probe, actor_source, make_config, model_folder

KINDS = ("cuda", "npu")


class Counted(Probe):
    def __init__(self, config, *args):
        warnings.simplefilter("ignore")
        npu.MOST_BLOCKS = 3  # so that tiny batches are split too
        if config.actor.kernels.transformer_impl == "transformer_engine":
            transformer_engine.install()
        super().__init__(config, *args)
        self._checked = set(LEDGER.communicators.values())
        flash.CALLS.clear()  # those of the start-up checks

    def vendor_calls(self):
        return set(flash.CALLS)

    def groups(self):
        """Those that were connected at start-up, and those that are connected now."""
        return self._checked, set(LEDGER.communicators.values())

    def take_waits(self):
        waits = LEDGER.work.waits
        LEDGER.start_counting()
        return waits


class FlashInFp32(Counted):
    """Sends fp32 down the flash path too, so that it is held to 1e-4 and not to bf16's tolerance."""

    def __init__(self, *args):
        flash.DTYPES.add(torch.float32)
        cuda.FLASH_DTYPES += (torch.float32,)
        super().__init__(*args)


class _Remembering(SimulatedCluster):
    def start(self, *args, **kwargs):
        self.group = super().start(*args, **kwargs)
        return self.group


def simulated_config(kind, family="qwen2", model=None, run=None, generate=None, **layout):
    sampling = {"max_tokens": 16, "temperature": 0.7}
    sections = {"generate_config": {"backend": "builtin", "sampling_config": sampling, **(generate or {})}}
    folder = model_folder(family, **(model or {}))
    return make_config(folder, run={"device": kind, **(run or {})}, sections=sections, **layout)


def match_transformers(config, worker=Counted):
    """Returns the vendor operators that the run called. No group may have connected after start-up."""
    with _Remembering(config.run.device, TIMEOUT_S) as cluster:
        samples = ragged_batch(GROUPS, VOCAB) + forest_batch(VOCAB, len(GROUPS))
        checks = compare(config, actor_source(config), samples, cluster, worker)
        assert not [check for check in checks if not check.passed]
        late = {group for checked, used in cluster.group.call_all("groups") for group in used - checked}
        assert not late, late
        return set().union(*cluster.group.call_all("vendor_calls"))


def waits_in_an_update(config, worker=Counted):
    """Rank 0's, by source line."""
    with SimulatedCluster(config.run.device, TIMEOUT_S) as cluster:
        actor = start_actor(config, cluster, worker)
        for _ in range(2):
            actor.group.call_all("take_waits")
            actor.update(batch(), LOSS, lr=1e-3)
        return actor.group.call_all("take_waits")[0]


def waits_for_each_layer(kind, worker=Counted, **settings):
    """The source lines at which a deeper model waits more often."""
    shallow, deep = (
        waits_in_an_update(simulated_config(kind, "qwen3", {"num_hidden_layers": layers}, **settings), worker)
        for layers in (1, 3)
    )
    assert shallow
    return set(deep - shallow)
