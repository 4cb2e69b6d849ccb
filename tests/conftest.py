import torch

from mindspeed_rl_port.run.quiet import quiet_libraries

# Test models are tiny, and the cores belong to the ranks.
torch.set_num_threads(1)
quiet_libraries()
