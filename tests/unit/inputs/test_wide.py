import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.ranking import batch, category, fill

import martlet.models as mm

SCHEMA = mm.Schema([category("a", nullable=True), category("b"), category("c", str)])
LISTS = mm.Schema([category("a"), category("b"), category("tags", str, is_list=True)])


def weights_of(block, features):
    """Untrained keys read random rows in training, so equal weights mean equal keys."""
    return {name: value.numpy()[:, 0] for name, value in block(features, training=True).items()}


def crosses(kind, schema, **options):
    return kind(schema, embeddings_initializer="uniform", **options)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    st.lists(st.lists(st.integers(0, 3), max_size=5), min_size=1, max_size=4),
    st.sampled_from(["multi_hot", "count"]),
)
def test_an_encoding_is_the_hot_matrix_times_the_weights(lists, mode):
    block = mm.CategoryEncoding(mm.Schema([category("tags", is_list=True)]), mode)
    weights = np.stack(list(fill(block["tags"], [0, 1, 2, 3]).values()))
    hot = np.stack([np.bincount(np.array(row, int), minlength=4) for row in lists])
    outputs = block({"tags": tf.ragged.constant(lists, tf.int64, ragged_rank=1)})["tags"]
    assert_allclose(outputs, (hot if mode == "count" else hot > 0) @ weights, atol=1e-6)


def test_each_combination_has_one_weight_of_its_own():
    rows = list(itertools.product([0, 1, -1, 2**62], [0, 1, -1], ["", "x"])) * 2
    a, b, c = map(list, zip(*rows, strict=True))
    weights = weights_of(crosses(mm.HashedCrossAll, SCHEMA, max_level=3), batch(a=a, b=b, c=c))
    counts = {name: len(set(values)) for name, values in weights.items()}
    assert counts == {"cross_a_b": 12, "cross_a_c": 8, "cross_b_c": 6, "cross_a_b_c": 24}
    assert len(set(np.concatenate(list(weights.values())))) == 50


def test_a_key_depends_on_missingness_and_not_on_the_integer_type():
    block = crosses(mm.HashedCross, SCHEMA.without("c"))
    features = {
        "a": np.array([0, 0, -5]),
        "b": np.array([1, 1, 1]),
        "a__missing": np.array([False, True, False]),
    }
    wide = weights_of(block, features)["cross_a_b"]
    assert wide[0] != wide[1]
    assert_allclose(weights_of(block, {**features, "a": features["a"].astype("int8")})["cross_a_b"], wide)


def test_num_bins_is_honoured():
    features = batch(a=list(range(200)), b=[1] * 200, c=["x"] * 200)
    assert (
        len(set(weights_of(crosses(mm.HashedCross, SCHEMA, num_bins=5, output_name="x"), features)["x"])) == 5
    )
    inferred = crosses(mm.HashedCrossAll, SCHEMA, infer_num_bins=True, max_num_bins=3)
    assert len(set(weights_of(inferred, features)["cross_a_b"])) == 3


@pytest.mark.parametrize(("mode", "times"), [("multi_hot", 1), ("count", 2)])
def test_a_cross_with_a_list_sums_over_its_items(mode, times):
    features = batch(a=[1] * 4, b=[1, 1, 1, 2], tags=[["x"], ["y"], ["x", "y", "y"], []])
    weights = weights_of(crosses(mm.HashedCrossAll, LISTS, output_mode=mode), features)
    x, y, both, empty = weights["cross_a_tags"]
    assert x != y and empty == 0
    assert_allclose(both, x + times * y, atol=1e-7)
    assert len(set(weights["cross_a_b"])) == 2


def test_combinations_can_be_left_out():
    block = mm.HashedCrossAll(SCHEMA, max_level=3, ignore_combinations=[["b", "a"]])
    assert block.output_names() == ["cross_a_c", "cross_b_c"]
    with pytest.raises(ValueError, match="typo"):
        mm.HashedCrossAll(SCHEMA, ignore_combinations=[["a", "typo"]])
    with pytest.raises(ValueError, match=r"two categorical columns, but got only \['a'\]"):
        mm.HashedCross(SCHEMA.select_by_name("a"))
