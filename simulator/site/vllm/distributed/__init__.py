import torch.distributed as dist


def destroy_model_parallel(): ...


def destroy_distributed_environment():
    dist.destroy_process_group()
