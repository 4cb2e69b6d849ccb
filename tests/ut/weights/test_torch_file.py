"""Files that torch.save wrote are read, and nothing that they name is imported or run."""

import argparse
import os
import sys
import zipfile
from collections import OrderedDict, defaultdict, deque
from types import ModuleType

import numpy as np
import pytest
import torch

from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.weights.torch_file import read_torch_file

WEIGHT = torch.arange(12.0).bfloat16().view(3, 4)[1:].T


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 4])  # Megatron's, and that of MindSpeed-LLM's converters
def test_tensors_come_back_and_no_code_runs(tmp_path, protocol):
    marked = torch.nn.Parameter(WEIGHT)
    marked.tensor_model_parallel = True
    content = {
        "args": argparse.Namespace(moe_tp_extend_ep=True, hook=Call(os.mkdir, str(tmp_path / "ran"))),
        "state": [np.random.get_state(), deque([1]), torch.zeros(2, dtype=torch.float8_e4m3fn)],
        "model0": OrderedDict(weight=marked),
        "model1": defaultdict(dict, weight=torch.nn.Parameter(WEIGHT)),
    }
    torch.save(content, tmp_path / "file.pt", pickle_protocol=protocol)
    found = read_torch_file(tmp_path / "file.pt")
    assert torch.equal(found["model0"]["weight"], WEIGHT) and torch.equal(found["model1"]["weight"], WEIGHT)
    assert found["args"]["moe_tp_extend_ep"] is True
    assert not (tmp_path / "ran").exists()


def test_an_ascend_tensor_is_read_without_torch_npu(tmp_path, monkeypatch):
    def _rebuild_npu_tensor(*arguments):
        pytest.fail("the file's function ran")

    _rebuild_npu_tensor.__module__, _rebuild_npu_tensor.__qualname__ = "vendor", "_rebuild_npu_tensor"
    with monkeypatch.context() as saving:
        saving.setitem(sys.modules, "vendor", vendor := ModuleType("vendor"))
        vendor._rebuild_npu_tensor = _rebuild_npu_tensor
        saving.setattr(torch.serialization, "location_tag", lambda storage: "npu:3")
        _, arguments = WEIGHT.__reduce_ex__(2)  # torch-npu adds the tensor's format to these
        torch.save({"weight": Call(_rebuild_npu_tensor, *arguments, 2)}, tmp_path / "file.pt")
    assert b"npu:3" in (tmp_path / "file.pt").read_bytes()
    assert torch.equal(read_torch_file(tmp_path / "file.pt")["weight"], WEIGHT)


def test_a_file_that_was_compressed_afterwards_is_refused(tmp_path):
    torch.save({"weight": WEIGHT}, tmp_path / "file.pt")
    with (
        zipfile.ZipFile(tmp_path / "file.pt") as plain,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    with pytest.raises(UserError, match="compressed after torch wrote it"):
        read_torch_file(tmp_path / "packed.pt")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_not_loaded(tmp_path, monkeypatch):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.zeros(1)).save(tmp_path / "file.pt")
    monkeypatch.setattr(torch.jit, "load", lambda *arguments, **options: pytest.fail("it was loaded"))
    with pytest.raises(UserError, match="TorchScript"):
        read_torch_file(tmp_path / "file.pt")
