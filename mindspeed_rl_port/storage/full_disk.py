"""Tell a full disk from other failures, whichever library met it."""

import re

# ENOSPC and EDQUOT by their text, since that is all that tokenizers and safetensors keep of them.
_TEXT = re.compile(r"No space left on device|quota exceeded", re.I)


def is_disk_full(error: BaseException) -> bool:
    """torch's zip writer hides the system's error behind one of its own, so earlier errors count too."""
    if _TEXT.search(str(error)):
        return True
    return error.__context__ is not None and is_disk_full(error.__context__)


def write_failure(error: BaseException) -> str:
    """The cause of a failed write, to follow a colon in a message."""
    if is_disk_full(error) and "the disk is full" not in str(error):
        return f"the disk is full ({error})"
    return str(error)
