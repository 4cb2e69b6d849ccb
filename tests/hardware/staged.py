"""A torch.distributed backend for ranks that share a device, which NCCL and HCCL refuse.

gloo takes few collectives on CUDA tensors and none on an NPU's, so every tensor passes through the host.
Collectives finish before they return. Only sends and receives wait for `wait()`.
"""

import torch
import torch.distributed as dist

BACKEND = "staged"
_COLLECTIVE_TAG, _PAIR_TAG = 0, 1


class _Work:
    def __init__(self, pending=None, host=None, target=None):
        self._pending, self._host, self._target = pending, host, target

    def wait(self, timeout=None):
        if self._pending is not None:
            self._pending.wait()
            if self._target is not None:
                self._target.detach().copy_(self._host)
        self._pending = None
        return True


def _on_host(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


class StagedGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout, place):
        super().__init__(rank, size)
        self._store, self._gloo = store, dist.ProcessGroupGloo(store, rank, size, timeout)
        # torch keeps a group's name in its backends, and chooses the device of pickled objects by them.
        for device in (torch.device("cpu"), place):
            self._register_backend(device, dist.ProcessGroup.BackendType.GLOO, self._gloo)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)

    def get_group_store(self):
        return self._store

    def send(self, tensors, peer, tag):
        return self._send(*tensors, peer, _PAIR_TAG + tag)

    def recv(self, tensors, peer, tag):
        return self._receive(*tensors, peer, _PAIR_TAG + tag)

    def barrier(self, opts=None):
        self._gloo.barrier().wait()
        return _Work()

    def allreduce(self, tensors, opts):
        for tensor in tensors:
            tensor.detach().copy_(self._reduced(tensor, opts))
        return _Work()

    def reduce_scatter_single(self, output, whole, opts):
        own = self._reduced(whole, opts).view(self.size(), *output.shape)[self.rank()]
        output.detach().copy_(own)
        return _Work()

    def reduce_scatter(self, outputs, lists, opts):
        parts = lists[0]
        reduced = self._reduced(torch.cat([part.flatten() for part in parts]), opts)
        own = reduced.split([part.numel() for part in parts])[self.rank()]
        outputs[0].detach().copy_(own.view(outputs[0].shape))
        return _Work()

    def reduce_scatter_single_coalesced(self, outputs, wholes, opts):
        for output, whole in zip(outputs, wholes, strict=True):
            self.reduce_scatter_single(output, whole, opts)
        return _Work()

    def allgather(self, lists, tensors, opts=None):
        return self.alltoall(lists[0], tensors * self.size())

    def all_gather_single(self, whole, own, opts=None):
        return self.allgather([whole.detach().view(self.size(), own.numel()).unbind()], [own.flatten()])

    def all_gather_single_coalesced(self, wholes, owns, opts=None):
        for whole, own in zip(wholes, owns, strict=True):
            self.all_gather_single(whole, own)
        return _Work()

    def all_to_all_single(self, output, source, output_sizes, source_sizes, opts=None):
        return self.alltoall(self._split(output, output_sizes), self._split(source, source_sizes))

    def alltoall(self, outputs, sources, opts=None):
        return self._exchange(dict(enumerate(sources)), dict(enumerate(outputs)))

    def broadcast(self, tensors, opts):
        sources = [tensors * self.size()] if self.rank() == opts.rootRank else []
        return self.scatter(tensors, sources, opts)

    def scatter(self, outputs, lists, opts):
        return self._exchange(dict(enumerate(lists[0] if lists else ())), {opts.rootRank: outputs[0]})

    def gather(self, lists, tensors, opts):
        return self._exchange({opts.rootRank: tensors[0]}, dict(enumerate(lists[0] if lists else ())))

    allreduce_coalesced = allreduce
    # Their names in torch 2.11.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _split(self, tensor, sizes):
        return tensor.detach().split(
            [int(size) for size in sizes] or [len(tensor) // self.size()] * self.size()
        )

    def _reduced(self, tensor, opts):
        host, options = _on_host(tensor), dist.AllreduceOptions()
        options.reduceOp = opts.reduceOp
        self._gloo.allreduce([host], options).wait()
        return host

    def _exchange(self, sources, outputs):
        """Both are tensors by peer. Every source is read before any output is written."""
        own_source, own_output = sources.pop(self.rank(), None), outputs.pop(self.rank(), None)
        works = [self._send(tensor, peer, _COLLECTIVE_TAG) for peer, tensor in sources.items()]
        works += [self._receive(tensor, peer, _COLLECTIVE_TAG) for peer, tensor in outputs.items()]
        if own_source is not None:
            own_output.detach().copy_(_on_host(own_source))
        for work in works:
            work.wait()
        return _Work()

    def _send(self, tensor, peer, tag):
        host = _on_host(tensor)
        return _Work(self._gloo.send([host], peer, tag), host) if host.numel() else _Work()

    def _receive(self, tensor, peer, tag):
        host = torch.empty(tensor.shape, dtype=tensor.dtype)
        return _Work(self._gloo.recv([host], peer, tag), host, tensor) if host.numel() else _Work()


def _one_by_one(operations):
    return [each.op(each.tensor, each.peer, each.group, each.tag) for each in operations]


def install(kind):
    """Changes torch.distributed for good, so a process that has called it uses no other backend."""

    def create(*args):
        return StagedGroup(*args, torch.empty(0, device=kind).device)

    dist.Backend.register_backend(BACKEND, create, devices=["cpu"])
    # torch-npu replaces this with a function that goes straight to HCCL.
    dist.batch_isend_irecv = dist.distributed_c10d.batch_isend_irecv = _one_by_one
