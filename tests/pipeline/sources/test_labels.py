import numpy as np
import pytest

from pathgcn.pipeline import PathGCNError
from pathgcn.pipeline.sources.labels import LabelEncoder, encode_label_array


@pytest.mark.parametrize(
    ("y", "requested_task", "allow_negative", "task", "classes", "expected"),
    [
        ([7, -1, 3], None, False, "multiclass", [3, 7], np.int32([1, -1, 0])),
        ([7, -1, 3], None, True, "multiclass", [-1, 3, 7], np.int32([2, 0, 1])),
        ([1.0, np.nan, 0.0], None, False, "multiclass", [0, 1], np.int32([1, -1, 0])),
        ([-1, -1], None, False, None, [], np.int32([-1, -1])),
        ([0.5, -2.0, np.nan], None, False, "regression", [0], np.float32([[0.5], [-2], [np.nan]])),
        ([1, -1], "regression", False, "regression", [0], np.float32([[1], [-1]])),
        ([[1, 0], [-1, np.nan]], None, False, "multilabel", [0, 1], np.int8([[1, 0], [-1, -1]])),
        ([[1, 0], [-2, 0]], None, False, "regression", [0, 1], np.float32([[1, 0], [-2, 0]])),
    ],
)
def test_encode_label_array(y, requested_task, allow_negative, task, classes, expected):
    encoder, labels = encode_label_array(np.array(y), requested_task, allow_negative, "source")
    assert encoder == LabelEncoder(task, classes)
    np.testing.assert_array_equal(labels, expected, strict=True)


@pytest.mark.parametrize(("y", "task"), [([0.5, 1], "multiclass"), ([[0, 1]], "multiclass"), ([0, 2], "multilabel")])
def test_rejects_labels_that_do_not_match_the_task(y, task):
    with pytest.raises(PathGCNError, match=f"do not suit --task {task}"):
        encode_label_array(np.array(y), task, False, "source")


@pytest.mark.parametrize(
    ("names", "expected"), [(["10", "-1", "9"], [-1, 9, 10]), (["10", "09"], ["09", "10"]), (["1", "+2"], ["+2", "1"])]
)
def test_only_canonical_integer_names_become_integers(names, expected):
    assert LabelEncoder.from_class_names("multiclass", names, "source").classes == expected
