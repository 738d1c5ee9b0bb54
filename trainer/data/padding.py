"""The few sizes that batches are padded to, so that one CUDA graph serves many of them."""

_MIN_NODE_STEP = 512
_NODE_STEPS_PER_DOUBLING = 8


def round_up_node_count(count: int) -> int:
    """Padding nodes cost as much as real ones, so they add at most an eighth to a large batch."""
    step = max((1 << count.bit_length()) // (2 * _NODE_STEPS_PER_DOUBLING), _MIN_NODE_STEP)
    return -(-count // step) * step


def round_up_to_power_of_two(count: int) -> int:
    """For entries and labelled rows, whose padding costs little."""
    return 1 << max(count - 1, 0).bit_length()
