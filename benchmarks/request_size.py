"""What the controller pickles for one `backward` call of a preset: python -m benchmarks.request_size

No rank runs. Every response has the preset's most tokens.
"""

import time

import numpy as np

from benchmarks.tables import describe_machine, print_table
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.remote import RemoteGroup
from mindspeed_rl_port.config.load import load_config
from mindspeed_rl_port.packing.sample import Sample

PRESETS = ("grpo_qwen25_7b_8xH100", "grpo_qwen25_32b_A3", "grpo_deepseek_r1_671b_A3")
PROMPT_TOKENS = 128


class CountingGroup(RemoteGroup):
    sent = 0

    def _start_ranks(self, cleanup):
        return ""

    def _send(self, ranks, request):
        self.sent += len(request)

    def _receive(self, ranks, timeout_s):
        return dict.fromkeys(ranks)


def mini_batch(config):
    tokens, samples = config.generate.sampling_config.max_tokens, []
    for group in range(config.rl.mini_batch_size):
        prompt = np.zeros(PROMPT_TOKENS, np.int32)
        for _ in range(config.rl.n_samples_per_prompt):
            log_probs = {name: np.zeros(tokens, np.float32) for name in ("sampler_log_prob", "ref_log_prob")}
            sample = Sample(group, prompt, np.zeros(tokens, np.int32))
            samples.append(sample.with_targets(**log_probs, advantage=0.5))
    return weighted(samples, config.rl.token_level_loss)


def measure(preset):
    config = load_config(preset, None, [], None)
    ranks, replicas, samples = (
        config.actor.layout.num_ranks,
        config.actor.layout.data_parallel_size,
        mini_batch(config),
    )
    shares = [samples[replica::replicas] for replica in range(replicas)]
    group, start = CountingGroup(dict, ranks), time.process_time()
    group.call("backward", [("actor", shares[rank % replicas]) for rank in range(ranks)])
    cost = {"MiB": f"{group.sent / 2**20:,.0f}", "CPU seconds": f"{time.process_time() - start:.2f}"}
    return {"Preset": preset, "Ranks": ranks, "Replicas": replicas, **cost}


if __name__ == "__main__":
    print(describe_machine("cpu"))
    print_table([measure(name) for name in PRESETS])
