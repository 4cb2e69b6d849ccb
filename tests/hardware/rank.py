"""A rank's process, which serves one group after another: python -m tests.hardware.rank DESCRIPTOR"""

import gc
import os
import sys
from multiprocessing.connection import Connection

from mindspeed_rl_port.cluster.remote import Rank


def serve(connection):
    """A message of its own, a rank's number, comes ahead of each group's requests."""
    outputs = {number: os.dup(number) for number in (1, 2)}
    rank = None
    while True:
        request = connection.recv_bytes()
        if request.isdigit():
            rank = Rank(int(request))
            gc.collect()  # the last group's tensors would count as this one's
            for number, original in outputs.items():  # a run points them at its own logs
                os.dup2(original, number)
        else:
            connection.send_bytes(rank.answer(request))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        os._exit(0)  # a failed group's communicators could hold up an orderly exit for good
