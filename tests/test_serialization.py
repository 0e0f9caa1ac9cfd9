"""The one codec for nests of values and tensors."""

import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from loftnn.errors import InputError
from loftnn.serialization import from_json, to_json


class Pair(NamedTuple):
    first: object
    second: object


CLASSES = (Pair, range, frozenset, np.ndarray)
keys = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
nests = st.recursive(
    keys | st.builds(range, st.integers(0, 9)) | st.sets(keys) | st.frozensets(keys),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(keys, inner)
    ),
    max_leaves=8,
)


def over_the_wire(data):
    return json.loads(json.dumps(data, allow_nan=False))


@given(nests)
def test_a_nest_comes_back_from_strict_json_as_it_was(nest):
    back = from_json(over_the_wire(to_json(nest, classes=CLASSES)), classes=CLASSES)
    assert back == nest and type(back) is type(nest)


@pytest.mark.parametrize("apart", [True, False], ids=["tensors apart", "tensors written out"])
def test_tensors_and_arrays_keep_their_values_and_dtypes(apart):
    nest = {"dense": torch.eye(2).half(), "array": np.array([[1, np.inf]], np.float32)}
    if apart:
        nest["sparse"] = torch.eye(3).to_sparse(1)
    tensors = [] if apart else None
    data = over_the_wire(to_json(nest, "It", tensors, CLASSES))
    torch.testing.assert_close(from_json(data, tensors, CLASSES), nest, rtol=0, atol=0)


def test_the_form_that_checkpoints_hold_stays_as_it_is():
    nest = [(1, None), {2}, {3: float("inf")}, Counter("a"), torch.half, torch.ones(1).long()]
    assert to_json(nest) == [
        {"tuple": [1, None]},
        {"set": [2]},
        {"dict": [[3, {"float": "inf"}]]},
        {"Counter": [["a", 1]]},
        {"dtype": "float16"},
        {"numbers": [[1], {"dtype": "int64"}]},
    ]


def test_no_class_passes_unless_it_is_named():
    with pytest.raises(InputError, match="extra holds a range"):
        to_json({"rows": range(3)}, "extra")
    with pytest.raises(KeyError):
        from_json(to_json(Pair(1, 2), classes=CLASSES))
