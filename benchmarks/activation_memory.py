"""Peak activation memory of a rank on one 16k-token sample: python -m benchmarks.activation_memory"""

from benchmarks.resident import peak_mib, resident_mib, return_freed_memory
from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.verify.compare import ragged_batch
from simulator.tiny import Probe, make_config, model_folder, running_actor

TOKENS = 16_384
MODEL = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 512}


class Measured(Probe):
    def backward(self, *args):
        before, terms, backward = resident_mib(), {}, super().backward
        self._extra = peak_mib(lambda: terms.update(backward(*args))) - before
        return terms

    def extra_mib(self):
        return self._extra


def measure(cp, algo):
    config = make_config(model_folder(**MODEL), "sft", {"seq_length": TOKENS}, cp=cp, algo=algo)
    with running_actor(config, Measured) as actor:
        for response in (64, TOKENS - 1024):  # the first pass pays for what is allocated once
            samples = ragged_batch([(1024, [response])], MODEL["vocab_size"])
            actor.backward(weighted(samples, token_level=True), sft_loss)
        return max(actor.group.call_all("extra_mib"))


if __name__ == "__main__":
    quiet_libraries()
    return_freed_memory()
    alone = measure(1, "ring")
    print(f"CP1          {alone:5.0f} MiB", flush=True)
    for algo in ("ring", "ulysses"):
        for cp in (2, 4):
            extra = measure(cp, algo)
            print(f"CP{cp} {algo:8} {extra:5.0f} MiB  {extra / alone:.2f} of CP1", flush=True)
