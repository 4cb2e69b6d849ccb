"""RL post-training for language models on megatron-core and Ray."""

import warnings

# Megatron warns on import about each optional package it lacks. We supply those parts ourselves.
warnings.filterwarnings("ignore", module=r"megatron\.")
# It also calls two collectives by names that torch is retiring.
warnings.filterwarnings("ignore", message=r"`torch\.distributed\.\w+_tensor` is deprecated")
