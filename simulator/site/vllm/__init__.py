"""A strict stand-in for vLLM 0.35, with its traps. It computes with transformers, on the host.

Sleep at level 2 destroys the weights. The prefix cache outlives everything but a reset. Log-probs
come before the temperature. On the simulated Ascend device, vllm_ascend adds its own traps.
"""

from types import SimpleNamespace as AsyncEngineArgs

from vllm.llm import LLM, engines
from vllm.sampling_params import SamplingParams

__all__ = ["LLM", "AsyncEngineArgs", "SamplingParams", "engines"]
