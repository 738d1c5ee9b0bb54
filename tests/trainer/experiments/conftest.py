import json

import pytest


@pytest.fixture
def read_results():
    """A function that returns a study directory's result records, by file name."""
    return lambda directory: {path.name: json.loads(path.read_text()) for path in directory.glob("results/*.json")}
