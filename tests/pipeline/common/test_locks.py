import errno
import fcntl
from unittest.mock import Mock

import pytest

from pathgcn.pipeline.common.errors import PathGCNError
from pathgcn.pipeline.common.locks import acquire_lock
from pathgcn.pipeline.common.storage import Directory


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_rejects_file_system_without_flock(tmp_path, monkeypatch, error_number):
    monkeypatch.setattr(fcntl, "flock", Mock(side_effect=OSError(error_number, "flock failed")))
    with pytest.raises(PathGCNError, match="does not support flock"), acquire_lock(Directory(tmp_path)):
        pass
