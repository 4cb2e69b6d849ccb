"""Find a run's kind of device, on this machine or on a running Ray cluster."""

from mindspeed_rl_port.cluster import torchrun
from mindspeed_rl_port.cluster.launch import Cluster
from mindspeed_rl_port.cluster.ray_session import ray_session, running_cluster
from mindspeed_rl_port.devices.select import choose_device, is_here


def open_cluster(requested: str) -> Cluster:
    """For `megatron_training.device`. A controller on a node without that device keeps no rank itself."""
    kind = choose_device(requested, cluster_accelerators)
    return Cluster(kind, in_process=is_here(kind))


def cluster_accelerators() -> list[str] | None:
    if torchrun.is_launched() or running_cluster() is None:
        return None
    with ray_session():
        import ray

        from mindspeed_rl_port.cluster.ray_placement import ACCELERATORS

        resources = ray.cluster_resources()
    return [kind for kind, (resource, _) in ACCELERATORS.items() if resources.get(resource)]
