"""Finds and verifies the records in a range of a TFRecord file, which may start at any byte.

A record is `uint64 length, uint32 crc(length), payload, uint32 crc(payload)`, in little-endian
order. Each checksum is a masked CRC-32C.
"""

from pathlib import Path

import numba
import numpy as np

from ffm_model.config import limits
from ffm_model.kernel.caching import compile_cached

# The statuses of `split_records`.
OK, CORRUPT, TOO_LONG = range(3)

_LENGTH_BYTES = 8
CRC_BYTES = 4
HEADER_BYTES = _LENGTH_BYTES + CRC_BYTES
_CRC_POLYNOMIAL = 0x82F63B78
_CRC_MASK_DELTA = 0xA282EAD8

# `_nrt=False` disables reference counting of `data`, which would cost more than these functions.
_inline = numba.njit(forceinline=True, _nrt=False)
_compile = compile_cached([Path(limits.__file__)])


def _build_crc_tables() -> np.ndarray:
    """Returns the [8, 256] lookup tables of the slicing-by-8 algorithm."""
    tables = np.empty((8, 256), np.uint32)
    crc = np.arange(256, dtype=np.uint32)
    for table in tables:
        for _ in range(8):
            crc = np.where(crc & 1, (crc >> 1) ^ np.uint32(_CRC_POLYNOMIAL), crc >> 1)
        table[:] = crc
    return tables


_CRC_TABLES = _build_crc_tables()


@_inline
def _read_little_endian(data: np.ndarray, start: int, size: int) -> int:
    value = 0
    for index in range(size):
        value |= int(data[np.uint64(start + index)]) << (8 * index)
    return value


@_inline
def _has_valid_crc(data: np.ndarray, start: int, stop: int) -> bool:
    """Whether `data[start:stop]` is followed by its masked CRC-32C."""
    crc = 0xFFFFFFFF
    while start + 8 <= stop:
        word = _read_little_endian(data, start, 8) ^ crc
        crc = 0
        for index in range(8):
            crc ^= int(_CRC_TABLES[7 - index, (word >> (8 * index)) & 0xFF])
        start += 8
    for position in range(start, stop):
        crc = int(_CRC_TABLES[0, (crc ^ data[position]) & 0xFF]) ^ (crc >> 8)
    crc ^= 0xFFFFFFFF
    masked_crc = (((crc >> 15) | (crc << 17)) + _CRC_MASK_DELTA) & 0xFFFFFFFF
    return masked_crc == _read_little_endian(data, stop, CRC_BYTES)


@_inline
def _is_header(data: np.ndarray, position: int) -> bool:
    """Whether `position` has a length under 2**32 and its checksum."""
    if position + HEADER_BYTES > len(data) or _read_little_endian(data, position + 4, 4):
        return False
    return _has_valid_crc(data, position, position + _LENGTH_BYTES)


@_compile
def split_records(data: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Verifies the complete records in the uint8 `data`, which starts at a record.

    Returns:
        The int64 [records, 2] start and stop of each payload before the first error, the number
        of bytes that those records occupy, and a status.
    """
    bounds = np.empty((len(data) // (HEADER_BYTES + CRC_BYTES), 2), np.int64)
    record_count = 0
    position = 0
    while position + HEADER_BYTES <= len(data):
        if not _has_valid_crc(data, position, position + _LENGTH_BYTES):
            return bounds[:record_count], position, CORRUPT
        size = _read_little_endian(data, position, _LENGTH_BYTES)
        if not 0 <= size <= limits.MAX_ROW_BYTES:
            return bounds[:record_count], position, TOO_LONG
        start = position + HEADER_BYTES
        stop = start + size
        if stop + CRC_BYTES > len(data):
            break
        if not _has_valid_crc(data, start, stop):
            return bounds[:record_count], position, CORRUPT
        bounds[record_count] = start, stop
        record_count += 1
        position = stop + CRC_BYTES
    return bounds[:record_count], position, OK


@_compile
def scan_headers(data: np.ndarray, limit: int) -> tuple[int, int, int]:
    """Finds the first valid header in `data`, and follows the records that start before `limit`.

    Returns:
        The start of the first record, the end of the last, and the number of records.
    """
    start = 0
    while start < limit and not _is_header(data, start):
        start += 1
    position = start
    record_count = 0
    while position < limit and _is_header(data, position):
        position += HEADER_BYTES + _read_little_endian(data, position, 4) + CRC_BYTES
        record_count += 1
    return start, position, record_count
