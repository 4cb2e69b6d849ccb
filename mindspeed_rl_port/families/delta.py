"""The sizes of a gated delta net, and the memory that follows from them."""

from math import ceil, gcd
from typing import NamedTuple

CHUNK = 64  # tokens whose updates of the state are solved for at once
# Chunks times heads that the plain kernel works on at once. A CPU's stay in its cache.
CPU_SLAB, ACCELERATOR_SLAB = 64, 2048


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int  # each key head serves as many neighbouring ones
    key_dim: int
    value_dim: int
    conv_width: int
    by_key_head: bool = False  # the input projection's parts alternate once for each key head

    @property
    def conv_channels(self) -> int:
        """Queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_channels

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_dim

    def share(self, ranks: int) -> "DeltaSizes":
        """One rank's heads. Value heads are padded to divide, and a key head repeats where it is split."""
        value_heads = ceil(self.value_heads / ranks)
        per_key = gcd(self.value_heads // self.key_heads, value_heads)
        return self._replace(key_heads=value_heads // per_key, value_heads=value_heads)

    def kept_bytes(self, tp: int, cp: int, value_bytes: int) -> float:
        """For the backward pass of each token that a rank holds, apart from the layer's input."""
        local, exchanged = self.share(tp), self.share(tp).share(cp)
        # The inputs of the convolution and of the rule; those of the gated norm, and its output.
        values = 2 * cp * exchanged.conv_channels + 3 * local.value_channels
        return values * value_bytes + cp * exchanged.value_heads * (12 + 2 * value_bytes)

    def working_bytes(self, tp: int, cp: int, tokens: float, on_cpu: bool = False) -> float:
        """What the plain kernel holds besides, during one layer's backward pass over a rank's `tokens`."""
        own = self.share(tp).share(cp)
        slab = min(CPU_SLAB if on_cpu else ACCELERATOR_SLAB, ceil(tokens * cp / CHUNK) * own.value_heads)
        per_chunk = CHUNK * (8 * (own.key_dim + own.value_dim) + 10 * CHUNK) + 5 * own.key_dim * own.value_dim
        return 4 * max(slab * per_chunk, 2 * tokens * cp * own.conv_channels)
