"""Fixes to Megatron that hold on every device, each with its reason and versions."""
