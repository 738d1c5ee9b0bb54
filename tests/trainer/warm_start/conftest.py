import pytest
from growing_graph import draw_columns, train_old_run, write_graph


@pytest.fixture(scope="session")
def old_run(tmp_path_factory):
    """Tests must not modify it."""
    return train_old_run(tmp_path_factory.mktemp("old"), draw_columns())


@pytest.fixture(scope="session")
def grown_store(tmp_path_factory):
    """Tests must not modify it."""
    return write_graph(tmp_path_factory.mktemp("grown") / "store", draw_columns())
