"""Changes to a library's state that last for one block."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def replacing(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes that `owner` already has, and afterwards leaves it as it was."""
    with ExitStack() as undo:
        for name, value in attributes.items():
            earlier, is_own = getattr(owner, name), name in vars(owner)
            setattr(owner, name, value)
            if is_own:
                undo.callback(setattr, owner, name, earlier)
            else:  # a method, which its class supplies
                undo.callback(delattr, owner, name)
        yield
