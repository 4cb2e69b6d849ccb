"""RL post-training for language models on megatron-core and Ray."""
