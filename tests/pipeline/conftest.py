import logging
import re

import pytest


@pytest.fixture
def count_written_shards(caplog):
    """A function that returns how many shard parts the last `preprocess` wrote."""
    caplog.set_level(logging.INFO, "pathgcn")
    return lambda: int(re.findall(r"Wrote (\d+) of", caplog.text)[-1])
