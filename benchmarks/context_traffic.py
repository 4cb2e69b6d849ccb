"""Kernel calls and bytes sent in one attention layer, on real ranks: python -m benchmarks.context_traffic"""

from collections import Counter
from unittest.mock import patch

import torch.distributed as dist

from benchmarks.tables import print_table
from mindspeed_rl_port.algorithms.losses import sft_loss
from mindspeed_rl_port.algorithms.weights import weighted
from mindspeed_rl_port.run.quiet import quiet_libraries
from mindspeed_rl_port.verify.compare import ragged_batch
from simulator.tiny import VOCAB, Probe, make_config, model_folder, running_actor

HEAD_SIZE, BF16 = 16, 2
GROUPS = [(97, [130, 41, 220, 75]), (55, [64, 190, 12, 140])]
CASES = [  # algorithm, CP, heads, KV heads, shared prompts
    ("ring", 2, 32, 8, False),
    ("ring", 4, 32, 8, False),
    ("ring", 4, 32, 8, True),
    ("ulysses", 2, 32, 8, False),
    ("ulysses", 4, 32, 8, True),
    ("ulysses", 8, 28, 4, False),
]


class Counting(Probe):
    def backward(self, *args):
        counts, direction, kernel = Counter(), ["forward"], self.device.kernel
        send, exchange = dist.batch_isend_irecv, dist.all_to_all_single
        engine = self.engines["actor"]
        hook = engine.chunks[0].output_layer.register_forward_hook(lambda *_: direction.append("backward"))

        def counted_send(operations):
            counts[direction[-1]] += sum(op.tensor.nbytes for op in operations if op.op is dist.isend)
            return send(operations)

        def counted_exchange(incoming, outgoing, group):
            counts[direction[-1]] += outgoing.nbytes * (group.size() - 1) // group.size()
            return exchange(incoming, outgoing, group=group)

        with (
            patch.multiple(dist, batch_isend_irecv=counted_send, all_to_all_single=counted_exchange),
            patch.object(kernel, "forward", wraps=kernel.forward) as forward,
            patch.object(kernel, "backward", wraps=kernel.backward) as backward,
        ):
            terms = super().backward(*args)
        hook.remove()
        self._counts = (forward.call_count, backward.call_count, counts["forward"], counts["backward"])
        return terms

    def counts(self):
        return self._counts


def measure(algo, cp, heads, kv_heads, shared):
    """The busiest rank's kernel calls and bytes, forward and backward, and the least of each."""
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": HEAD_SIZE}
    folder = model_folder("qwen3", num_hidden_layers=1, **shape)
    one_micro_batch = {"share_prompt": shared, "max_packing_token_size": 4096}
    config = make_config(folder, "sft", {"bf16": True}, one_micro_batch, cp=cp, algo=algo)
    with running_actor(config, Counting) as actor:
        tokens = actor.backward(weighted(ragged_batch(GROUPS, VOCAB), True), sft_loss)["tokens/useful"]
        counts = tuple(map(max, zip(*actor.group.call_all("counts"), strict=True)))
    head = tokens / cp * HEAD_SIZE * BF16  # one head of a rank's rows
    if algo == "ring":  # keys and values visit every other rank, and in backward so do their gradients
        forward = (cp - 1) * 2 * kv_heads * head
        return counts, (cp, cp, forward, 2 * forward)
    # Every other rank gets its query heads and a KV head at least, and returns its outputs.
    forward = (cp - 1) * 2 * (heads / cp + max(kv_heads / cp, 1)) * head
    return counts, (1, 1, forward, forward)


def main():
    quiet_libraries()
    rows = []
    for case in CASES:
        (algo, cp, heads, kv_heads, shared), (counts, least) = case, measure(*case)
        rows.append(
            {
                "Layout": f"{algo} {cp}, {heads}/{kv_heads} heads{', shared prompts' * shared}",
                "Calls, forward / backward": f"{counts[0]} / {counts[1]}",
                "Least": least[0],
                "KiB, forward / backward": f"{counts[2] / 1024:.0f} / {counts[3] / 1024:.0f}",
                "Of the least": f"{counts[2] / least[2]:.2f} / {counts[3] / least[3]:.2f}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
