"""Groups of workers: in this process, forked, on Ray or under torchrun."""

import warnings

# Every controller, rank and fork server imports this package before Megatron. A caller of the API never does.
# Megatron warns on import about each optional package it lacks. We supply those parts ourselves.
warnings.filterwarnings("ignore", module=r"megatron\.")
# It also calls two collectives by names that torch is retiring.
warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+_tensor` is deprecated")
