"""Binary search as a Triton device function."""

import triton
import triton.language as tl


@triton.jit
def search_right(values, low, high, target):
    """For each lane, the first index in `low:high` whose value exceeds `target`, or `high`."""
    while tl.max(high - low) > 0:
        middle, is_open = (low + high) >> 1, low < high
        is_before = tl.load(values + middle, mask=is_open, other=0) <= target
        low = tl.where(is_open & is_before, middle + 1, low)
        high = tl.where(is_open & ~is_before, middle, high)
    return low


@triton.jit
def find_row(indptr, row_count, entry):
    """The CSR row of each int64 `entry`, or `row_count` for padding."""
    return search_right(indptr + 1, tl.zeros_like(entry), tl.zeros_like(entry) + row_count, entry)
