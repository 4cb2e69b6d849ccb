"""Which encoding a user's file is in."""

from charset_normalizer import from_bytes

# Unicode, and what Chinese and Western Windows write by default. Among more, short files are misread.
ENCODINGS = ["utf_8", "utf_16", "utf_32", "gb18030", "cp1252"]


def encoding_of(content: bytes) -> str:
    """A codec's name. It is `utf_8` if none fits, so that decoding fails at the byte that is at fault."""
    # The library judges by how natural the text looks, and takes some UTF-8 that is full of symbols for GBK.
    is_utf8 = content.decode(errors="ignore").encode() == content
    match = None if is_utf8 else from_bytes(content, cp_isolation=ENCODINGS).best()
    return match.encoding if match else "utf_8"
