"""What a save takes of the host's and the device's memory, on the simulated devices."""

import json
import weakref
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from mindspeed_rl_port.engine.worker import Worker
from mindspeed_rl_port.loops.launch import train
from simulator.cluster import SimulatedCluster
from simulator.ledger import LEDGER
from tests.support.resumable import resumable_config, run, weights
from tests.support.tiny import TIMEOUT_S


class CountsItsSave(Worker):
    def __init__(self, config, *others):
        super().__init__(config, *others)
        self._report = Path(config.run.save).with_name("counts.json")

    def save(self, role, folder, *args):
        written, alive, on_device, stock_save = [], [], [], torch.save

        def save(values, *others, **named):
            written.append(weakref.ref(values))
            alive.append(sum(block() is not None for block in written))
            on_device.append(LEDGER.allocated.now)
            stock_save(values, *others, **named)

        self.apply(role, lambda engine: None)  # fetches what is offloaded
        pinned, allocated = LEDGER.pinned.now, LEDGER.allocated.now
        with patch.object(torch, "save", save):
            super().save(role, folder, *args)
            self.finish_saving()
        counts = {"pinned": LEDGER.pinned.now - pinned, "device": max(on_device) - allocated}
        self._report.write_text(json.dumps(counts | {"blocks": len(written), "at once": max(alive)}))


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("cuda", {"async_save": False}),
        pytest.param("cuda", {}, marks=pytest.mark.slow),
        pytest.param("npu", {}, marks=pytest.mark.slow),
        pytest.param("npu", {"swap_optimizer": True}, marks=pytest.mark.slow),
        pytest.param("cuda", {"no_save_optim": True}, marks=pytest.mark.slow),
    ],
)
def test_a_save_frees_each_block_once_it_is_written_and_pins_nothing(tmp_path, kind, keys):
    keys = {"train_iters": 1, "eval_iters": 0, "device": kind, "bf16": True, **keys}
    with SimulatedCluster(kind, TIMEOUT_S) as cluster:
        train(resumable_config(tmp_path, run=keys), cluster, CountsItsSave)
    counts = json.loads((tmp_path / "counts.json").read_text())
    assert counts.pop("blocks") >= len(weights(tmp_path / "run"))
    assert counts == {"pinned": 0, "device": 0, "at once": 1}


@pytest.mark.slow
def test_weights_saved_alone_are_the_masters_rounded_while_their_gather_is_still_due(tmp_path):
    layout = {"dp": 2, "bf16": True, "use_distributed_optimizer": True, "ddp_bucket_size": 3000}
    layout |= {"overlap_grad_reduce": True, "overlap_param_gather": True}
    for name in ("whole", "alone"):
        keys = {"train_iters": 2, "eval_iters": 0, "no_save_optim": name == "alone"}
        run(resumable_config(tmp_path / name, run=keys, **layout))
    masters, alone = weights(tmp_path / "whole/run"), weights(tmp_path / "alone/run")
    assert [name for name in masters if not torch.equal(masters[name].bfloat16(), alone[name])] == []
