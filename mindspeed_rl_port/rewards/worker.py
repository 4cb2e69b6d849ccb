"""A grading process. It is sent the verifiers' names, and then one sample at a time."""

import math
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from mindspeed_rl_port.child import parent_connection
from mindspeed_rl_port.errors import UserError
from mindspeed_rl_port.rewards.verifiers import Verifier, load_verifier
from mindspeed_rl_port.signals import leave_to_controller


def serve(connection: Connection) -> None:
    """Sends None when ready (or why not), then answers each request with a score or a failure's cause."""
    try:
        verifiers = {name: load_verifier(name) for name in connection.recv()}
    except UserError as error:
        connection.send(str(error))
        return
    connection.send(None)
    while True:
        name, *sample = connection.recv()
        connection.send(_score(verifiers[name], *sample))


def _score(verifier: Verifier, response: str, label: str, row: Mapping[str, Any]) -> float | str:
    try:
        value = verifier(response, label, row)
    except (Exception, SystemExit) as error:
        return f"raised {type(error).__name__}: {error}"
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    return f"returned {value!r}, not a finite number"


if __name__ == "__main__":
    leave_to_controller()
    with suppress(EOFError, ConnectionError):
        serve(parent_connection())
