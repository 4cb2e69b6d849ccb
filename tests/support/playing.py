"""Plays attempts in an arena, with no groups or verifiers around it."""

from mindspeed_rl_port.agents.play import Arena


def play(player, attempts, greedy, rollout, check_stop, note):
    """Each (prompt, seed)'s index and ending, as it ends."""
    with Arena(player, rollout, note) as arena:
        started = [arena.start(prompt, seed, greedy, {}) for prompt, seed in attempts]
        while arena.playing:
            check_stop()
            for attempt in arena.advance():
                yield started.index(attempt), attempt.ending.result()
