"""Limits on an input file. They keep a small file from costing what only a large one may."""

from pathlib import Path

from ...errors import InputError

MAX_RATIO = 200  # of unpacked bytes to packed ones; gzip seldom reaches it on real tables
# Bytes that may be unpacked whatever the ratio: of a gzip or a zip, and of stored texts that many
# rows may share, as in Parquet.
ZIP_ALLOWANCE, TEXT_ALLOWANCE = 2**20, 64 * 2**20
MAX_EMPTY_CELLS = 4_000_000  # in the rectangle around a sheet's cells, beyond 20 for each of those


def most_unpacked(packed: int, allowance: int) -> int:
    return max(allowance, MAX_RATIO * packed)


def check_unpacked(
    path: Path, size: int, allowance: int, remedy: str, packed: int | None = None
) -> None:
    if size > most_unpacked(path.stat().st_size if packed is None else packed, allowance):
        raise InputError(
            f"{path} unpacks to more than the limit of {allowance // 2**20} MiB or {MAX_RATIO} "
            f"times its size, whichever is more. {remedy}"
        )
