"""A worker that imports no torch, so that its ranks start quickly."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import time

AT_IMPORT = dict(os.environ), "torch" in sys.modules


class Bare:
    def __init__(self, rank, world_size, init_method):
        self.rank = rank

    def variables(self, *names):
        return self.rank, *map(os.environ.get, names)

    def at_import(self, name):
        """The variable as the factory's imports found it, and whether torch had come before them."""
        return AT_IMPORT[0].get(name), AT_IMPORT[1]

    def write(self, from_python, from_c):
        print(from_python, self.rank)
        ctypes.CDLL(None).puts(f"{from_c} {self.rank}".encode())

    def abort(self, rank, last_words):
        if self.rank == rank:
            os.write(2, f"{last_words}\n".encode())
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.abort()

    def fail(self, how, last_words):
        os.write(2, last_words)
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "exit":
            os._exit(3)
        if how == "hang":
            time.sleep(600)
        raise ValueError("odd")

    def terminate_a_child(self):
        child = subprocess.Popen(["sleep", "60"])
        child.terminate()
        return child.wait()

    def start_a_child(self):
        return subprocess.Popen(["sleep", "60"]).pid

    def measure(self, thing):
        return len(thing)

    def close(self):
        pass
