"""A hybrid model's delta nets by length, with a shared prompt and under CP: python -m benchmarks.hybrid

The model is four layers of Qwen3.5, three of them delta nets, with random weights in bf16. An accelerator
gets the widths of transformers' default config, and a CPU narrower ones. CP always runs on CPU ranks.
"""

import argparse
import tempfile
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from benchmarks.activation_memory import Measured
from benchmarks.resident import peak_mib, resident_mib, return_freed_memory, settled_clock
from benchmarks.tables import describe_machine, print_table
from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.cluster.launch import Cluster, ForkedCluster
from mindspeed_rl_port.engine.role import start_roles
from mindspeed_rl_port.models.packed import pack
from mindspeed_rl_port.packing.stream import build_stream
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.verify.compare import ragged_batch
from mindspeed_rl_port.weights.opening import open_source
from simulator.tiny import Probe, make_config
from simulator.tiny_tokenizer import save_tiny_tokenizer

PROMPT, SAMPLES, RESPONSE = 1000, 8, 128
BUDGET, CP_TOKENS, VOCABULARY = 8192, 16_384, 4096
LENGTHS = (2048, 4096, 8192, 16_384, 32_768)
WIDE = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 262_144,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
NARROW = WIDE | {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}


class LayerTimer(Probe):
    def time_delta_net(self, kind, tokens, repeats):
        """The seconds and the peak MiB of one delta net's forward and backward pass over one sample."""
        layer = self.engines["actor"].chunks[0].decoder.layers[0].self_attention
        stream = build_stream(ragged_batch([(1, [tokens])], VOCABULARY), remove_padding=True)
        packed, weight = pack(stream, self.device, 1.0, 1.0, False), layer.in_proj.weight
        hidden = weight.new_empty(tokens, 1, weight.shape[1]).normal_().requires_grad_()

        def passes():
            start = settled_clock(kind)
            output, _ = layer(hidden, packed_seq_params=packed)
            torch.autograd.grad(output, [hidden, *layer.parameters()], hidden.detach())
            return settled_clock(kind) - start

        passes()
        return median(passes() for _ in range(repeats)), _extra_mib(kind, passes)


def _extra_mib(kind, action):
    if kind == "cpu":
        before = resident_mib()
        return peak_mib(action) - before
    module = torch.get_device_module(kind)
    before = module.memory_allocated()
    module.reset_peak_memory_stats()
    action()
    return (module.max_memory_allocated() - before) / 2**20


@contextmanager
def running(cluster, worker=Probe, tokens=BUDGET, **settings):
    with tempfile.TemporaryDirectory() as folder, cluster:
        save_tiny_tokenizer(Path(folder))  # from a folder with nothing else, the weights are drawn
        run = {"device": cluster.device, "bf16": True, "seq_length": tokens, "micro_batch_size": 4 * SAMPLES}
        rl = {"use_dynamic_bsz": True, "max_packing_token_size": tokens, **settings.pop("rl", {})}
        config = make_config(folder, "sft", run, rl, **settings)
        source = open_source("actor", config.actor, NARROW if cluster.device == "cpu" else WIDE, config.run)
        actor = start_roles(config, {"actor": source}, cluster, worker)["actor"]
        print(*(f"{notice}\n" for notice in actor.group.call_all("notices")[0]), sep="", end="")
        yield actor


def by_length(args):
    # A forked rank returns freed memory to the system, so that its peak can be read.
    with running(ForkedCluster() if args.device == "cpu" else Cluster(args.device), LayerTimer) as actor:
        for tokens in LENGTHS:
            seconds, mib = actor.group.call_all("time_delta_net", args.device, tokens, args.repeats)[0]
            yield {
                "Tokens": f"{tokens:,}",
                "One delta net, ms": f"{seconds * 1e3:,.1f}",
                "µs a token": f"{seconds * 1e6 / tokens:.2f}",
                "Peak MiB": f"{mib:,.0f}",
                "KiB a token": f"{mib * 1024 / tokens:.1f}",
            }


def by_sharing(args):
    prompts, seconds = 1 if args.device == "cpu" else 4, {}
    samples = weighted(ragged_batch([(PROMPT, [RESPONSE] * SAMPLES)] * prompts, VOCABULARY), token_level=True)
    for share in (False, True):
        with running(Cluster(args.device), rl={"share_prompt": share}) as actor:
            clock = []
            for _ in range(1 + args.repeats):  # the first warms up
                terms = actor.update(samples, sft_loss, lr=1e-6)
                clock.append(settled_clock(args.device))
        seconds[share] = median(later - earlier for earlier, later in pairwise(clock))
        yield {
            f"{prompts} x {SAMPLES} samples of {PROMPT:,} + {RESPONSE} tokens": "Shared"
            if share
            else "Apart",
            "Tokens computed": f"{terms['tokens/computed']:,}",
            "Update, s": f"{seconds[share]:.3f}",
            "Times as fast": f"{seconds[False] / seconds[share]:.2f}",
        }


def by_context(args):
    peaks = []
    for cp, algo in ((1, "ring"), (4, "ring"), (4, "ulysses")):
        with running(ForkedCluster(), Measured, CP_TOKENS, cp=cp, algo=algo) as actor:
            for tokens in (1024, CP_TOKENS):  # the first pass pays for what is allocated once
                actor.backward(weighted(ragged_batch([(1, [tokens - 1])], VOCABULARY), True), sft_loss)
            peaks.append(max(actor.group.call_all("extra_mib")))
        yield {
            f"CPU ranks, one sample of {CP_TOKENS:,} tokens": f"CP{cp} {algo}" if cp > 1 else "CP1",
            "A rank's activations, MiB": f"{peaks[-1]:,.0f}",
            "Of CP1": f"{peaks[-1] / peaks[0]:.2f}",
        }


PARTS = {"length": by_length, "sharing": by_sharing, "context": by_context}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition(":")[0])
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], default="cpu")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3, help="after one to warm up")
    arguments = parser.parse_args()
    quiet_libraries()
    return_freed_memory()
    print(f"{describe_machine(arguments.device)}.\n")
    for part in arguments.parts:
        print_table(list(PARTS[part](arguments)))
