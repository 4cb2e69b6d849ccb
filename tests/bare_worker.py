"""A worker that imports no torch, so that its ranks start quickly."""

import os
import sys

AT_IMPORT = dict(os.environ), "torch" in sys.modules


class Bare:
    def __init__(self, rank, world_size, init_method):
        self.rank = rank

    def variables(self, *names):
        return self.rank, *map(os.environ.get, names)

    def at_import(self, name):
        """The variable as the factory's imports found it, and whether torch had come before them."""
        return AT_IMPORT[0].get(name), AT_IMPORT[1]

    def close(self):
        pass
