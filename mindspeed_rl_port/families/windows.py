"""Sliding windows: in some layers a token sees only itself and the last few before it."""

from collections.abc import Iterator
from typing import Any

from mindspeed_rl_port.families.shape import Fields, LayerKind, Shape

_KINDS: dict[str, LayerKind] = {"full_attention": "full", "sliding_attention": "window"}


class Windows(Shape):
    """The window is in every layer, unless the family reads `layer_types` or has a rule of its own."""

    default_window = 4096  # transformers', for a config.json that names none
    reads_layer_types = True

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self.window = self.window_in(fields) if "window" in self.kinds else None

    @classmethod
    def window_in(cls, fields: Fields) -> int | None:
        window: int | None = fields.get("sliding_window", cls.default_window)
        return window

    def slides(self, layer: int) -> bool:
        return True

    def kind_of(self, layer: int) -> LayerKind:
        listed = self.fields.get("layer_types") or ()
        if self.reads_layer_types and layer < len(listed):
            return _KINDS.get(listed[layer], "full")
        return "window" if self.window_in(self.fields) and self.slides(layer) else "full"

    @classmethod
    def field_problems(cls, fields: Fields) -> Iterator[str]:
        yield from super().field_problems(fields)
        window, listed = cls.window_in(fields), set(fields.get("layer_types") or ())
        if window is not None and not (isinstance(window, int) and window > 0):
            yield f"sliding_window={window!r} (use a positive whole number, or null for none)"
        if unknown := listed - _KINDS.keys():
            yield f"layer_types has {', '.join(sorted(unknown))} (only {' and '.join(_KINDS)} work)"
        if window is None and "sliding_attention" in listed:
            yield "layer_types has sliding_attention, but the model has no sliding_window"


class LateWindows(Windows):
    """Qwen's: off unless asked for, and then in the layers from max_window_layers on."""

    @classmethod
    def window_in(cls, fields: Fields) -> int | None:
        return super().window_in(fields) if fields.get("use_sliding_window") else None

    def slides(self, layer: int) -> bool:
        return layer >= int(self.fields.get("max_window_layers", 28))

    def tiny(self, tp: int) -> dict[str, Any]:
        """The first two layers then hold both kinds, if the model does."""
        early = {"layer_types": None, "max_window_layers": 1}
        return super().tiny(tp) | (early if len(set(self.kinds)) > 1 else {})

    def vllm_problems(self, ranks: int) -> Iterator[str]:
        yield from super().vllm_problems(ranks)
        if len(set(self.kinds)) > 1:
            yield "a sliding window in only some layers"
