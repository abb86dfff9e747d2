"""Counts a Parquet file's columns before pyarrow reads its footer, at kilobytes for each."""

import os
import re
from typing import IO

# In Thrift's compact form: the version, the length of a long schema, and the start of its root,
# up to the length of the root's name. The number of its children follows that name.
_ROOT = re.compile(rb"\x15.\x19\xfc[\x80-\xff]*+.(?:\x35.\x18|\x48)([\0-\x7f])", re.DOTALL)
_CHILDREN = re.compile(rb"\x15([\x80-\xff]{0,4}[\0-\x7f])")


def count_columns(file: IO[bytes]) -> int:
    """0 if they are few, or the footer begins in another way. pyarrow then has the last word."""
    end = file.seek(max(0, file.seek(0, os.SEEK_END) - 8))
    file.seek(max(0, end - int.from_bytes(file.read(4), "little")))
    root = _ROOT.match(start := file.read(256))
    if not (children := root and _CHILDREN.match(start, root.end() + root[1][0])):
        return 0
    return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(children[1])) // 2
