"""Opens a run's rollout, on the actor's devices or on its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.remote import RemoteGroup
from mindspeed_rl_port.engine.role import Role
from mindspeed_rl_port.rollout.handle import Rollout
from mindspeed_rl_port.rollout.separate.handle import Pool, SeparateRollout
from mindspeed_rl_port.rollout.separate.worker import SamplerWorker
from mindspeed_rl_port.run.job import Job


@contextmanager
def open_rollout(job: Job, cluster: Cluster, actor: Role, version: int) -> Iterator[Rollout]:
    """It has the actor's weights, which are `version`. After an error the cluster ends the samplers."""
    generate = job.config.generate
    devices = generate.ranks_per_engine if generate.backend == "vllm" else 1  # of one sampler
    if job.config.separate_devices:
        assert isinstance(actor.group, RemoteGroup)
        rollout: Rollout = SeparateRollout(actor.group, job.stop_ids, _pool(job, cluster, devices))
    else:
        rollout = Rollout(actor.group, job.stop_ids, devices)
    rollout.load(actor.weights(), version)
    yield rollout
    rollout.close()


def _pool(job: Job, cluster: Cluster, devices: int) -> Pool:
    config = job.config
    factory = partial(SamplerWorker, config, job.sources["actor"], job.stop_ids, cluster.device)

    def start(number: int) -> RemoteGroup:
        group = cluster.start(factory, 1, name=f"sampler_{number}", whole_devices=devices)
        assert isinstance(group, RemoteGroup)
        return group

    return Pool(
        size=config.separate_devices // devices,
        start=start,
        timeout_s=60 * config.run.hang_timeout_minutes,
        max_restarts=config.run.max_restarts,
        note=job.note,
        is_stopping=lambda: job.stopping.signal is not None,
    )
