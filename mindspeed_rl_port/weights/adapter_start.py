"""A loaded adapter as the first values of a role's own, so that the role computes the same at its start."""

import torch
from torch import Tensor

from mindspeed_rl_port.config.schema.role import LoraConfig
from mindspeed_rl_port.errors import UserError, show
from mindspeed_rl_port.families.lora import adapter_shapes, factor_name, repeated_factors
from mindspeed_rl_port.families.shape import Shape
from mindspeed_rl_port.models.architecture import VALUE_HEAD
from mindspeed_rl_port.models.lora import drawn_adapters
from mindspeed_rl_port.weights.adapter import HEAD, Adapter


class AdapterStart:
    """A rank or a layer that the loaded adapter lacks starts as a new one does, with B at zero."""

    def __init__(self, adapter: Adapter, shape: Shape, lora: LoraConfig, seed: int) -> None:
        self._adapter, self._lora = adapter, lora
        self._shapes = adapter_shapes(shape, lora.lora_target_modules, lora.lora_r)
        self._repeats = repeated_factors(shape, lora.lora_target_modules)
        self._draw = drawn_adapters(self._shapes, seed)

    def read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        values, (module, _, factor) = self._draw(name, ()), name.partition(".lora_")
        if loaded := self._loaded(f"{module}.weight"):
            a, b, scale = loaded
            if factor.startswith("A"):
                values[: len(a)] = a
            else:
                values[:, : len(a)] = b * (scale / self._lora.scale)
        return values[index]

    def _loaded(self, weight: str) -> tuple[Tensor, Tensor, float] | None:
        """adapter/ pads experts with zeros. From those neither factor would ever get a gradient."""
        factors = self._adapter.factors(weight) if weight in self._adapter.updates else None
        return factors if factors and factors[0].any() else None

    def check(self, section: str, value_head: bool) -> list[str]:
        """Refuses an adapter that the role's keys cannot hold. Returns how they differ from its own."""
        adapter, lora = self._adapter, self._lora

        def refuse(problem: str, fix: str = "") -> UserError:
            return UserError(
                f"{section}.load: training cannot go on from the adapter in {adapter.folder}, "
                f"since {problem}. "
                + (f"{fix}. Or merge" if fix else "Merge")
                + " it with `msrl export`, and load that model. Without lora_target_modules it is merged as "
                "it loads."
            )

        unused = {HEAD} if value_head else set()
        if adapter.has_magnitudes:
            raise refuse("it has use_dora")
        if whole := sorted(adapter.replaced.keys() - {VALUE_HEAD} - unused):
            raise refuse(f"it holds all of {whole[0]} (modules_to_save or bias)")
        own, others = {}, []
        for name, update in adapter.updates.items():
            if not (loaded := self._loaded(name)):
                continue
            if factor_name(module := name.removesuffix(".weight"), "A") in self._shapes:
                own[module] = update
            elif name not in unused and loaded[1].any():
                others.append(module)
        if others:
            leaves = sorted({module.rpartition(".")[2] for module in (*own, *others)})
            is_linear = {"gate", "router", "shared_expert_gate", "embed_tokens", "lm_head"}.isdisjoint(leaves)
            fix = f"Set lora_target_modules={show(leaves)}" if is_linear else ""
            raise refuse(f"it adapts {others[0]}, which lora_target_modules does not", fix)
        if (rank := max((update.rank for update in own.values()), default=0)) > lora.lora_r:
            raise refuse(f"it has rank {rank}, and lora_r is {lora.lora_r}", f"Set lora_r={rank}")
        for name, first in self._repeats.items():
            if (module := name.partition(".lora_")[0]) in own:
                a = adapter.factors(f"{module}.weight")[0]
                if not torch.equal(a, self.read(first, (slice(len(a)),))):
                    fix = "Use PEFT's names in lora_target_modules"
                    raise refuse(f"{module} has an A of its own, and Megatron's names share one", fix)
        notices = [f"Training goes on from the adapter in {adapter.folder}."]
        if 2 * len(own) < len(self._shapes) or any(update.rank < lora.lora_r for update in own.values()):
            notices.append("The LoRA keys ask for more layers or a higher rank, and those start at zero.")
        if any(update.scale != lora.scale for update in own.values()):
            notices.append(
                f"Its B is rescaled for lora_alpha / lora_r = {lora.scale:g}, to the same product."
            )
        if adapter.had_dropout:
            notices.append("It was trained with lora_dropout, which is not applied here.")
        return notices
