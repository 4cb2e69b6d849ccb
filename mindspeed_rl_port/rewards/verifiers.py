"""Maps the names in `verifier_function` to functions."""

from mindspeed_rl_port.config.user_code import load_function
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards import maths, plain, shape
from mindspeed_rl_port.rewards.plain import Verifier

BUILT_IN: dict[str, Verifier] = {
    "final_answer": plain.final_answer,
    "base_acc": maths.framed_accuracy,
    "math_verify_reward": maths.framed_accuracy,
    "math_17k_acc": maths.boxed_accuracy,
    "acc_for_ppo": maths.boxed_accuracy,
    "acc_for_dapo": maths.answer_line_accuracy,
    "retool_reward": maths.retool_reward,
    "acc": maths.graded_accuracy,
    "format": shape.think_then_answer,
    "strict_format": shape.strict_format,
    "step": shape.step,
}
_SYMBOLIC = (maths.framed_accuracy, maths.boxed_accuracy, maths.graded_accuracy)


def load_verifier(name: str) -> Verifier:
    """Return a verifier with its imports done, so that they do not count against its first timeout."""
    if name in BUILT_IN:
        if BUILT_IN[name] in _SYMBOLIC:
            maths.equivalent(r"\frac{\sqrt{2}}{2} + x", "x + 2^{-0.5}")
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(
            f"Unknown verifier '{name}'. Use one of {', '.join(BUILT_IN)}, or path/to/file.py:name."
        )
    return load_function(name)
