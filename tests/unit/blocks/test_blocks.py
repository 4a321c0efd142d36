import itertools

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.ranking import dense, randomize, relu_mlp

import martlet.models as mm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(5, 4)).astype("float32")


def built(block, inputs=X):
    block(inputs)
    randomize(block)
    return block


def test_an_mlp_has_dense_then_dropout_then_normalization():
    block = mm.MLPBlock(
        [3, 2], ["tanh", "relu"], dropout=0.5, normalization="batch_norm", no_activation_last_layer=True
    )
    kinds = ["Dense", "Dropout", "BatchNormalization", "Dense", "BatchNormalization"]
    assert [type(layer).__name__ for layer in block] == kinds
    assert [block[0].activation.__name__, block[3].activation.__name__] == ["tanh", "linear"]
    assert not np.allclose(block(X, training=True), block(X, training=True))
    assert_allclose(block(X), block(X))


def test_an_mlp_concatenates_what_its_filter_selects():
    inputs = {"b": X[:, 1:], "a": X[:, 0], "c": X}
    block = built(mm.MLPBlock([3, 2], filter=["a", "b"]), inputs)
    assert_allclose(block(inputs), relu_mlp(block[1:], X), atol=1e-6)


def test_layers_do_not_share_an_initializers_draw_or_an_activations_weights():
    block = mm.MLPBlock([4, 4], keras.layers.PReLU(), kernel_initializer=keras.initializers.GlorotNormal())
    block(X)
    assert not np.allclose(block[0].kernel, block[2].kernel) and block[1] is not block[3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mm.MLPBlock(64), "list of positive integers"),
        (lambda: mm.MLPBlock([4, 0]), "list of positive integers"),
        (lambda: mm.MLPBlock([4], ["relu", "relu"]), "2 activations for 1"),
        (lambda: mm.MLPBlock([4], normalization="batch"), "normalization"),
        (lambda: mm.MLPBlock([4], droput=0.1), "droput"),
        (lambda: mm.CrossBlock(0), "`depth`"),
        (lambda: mm.DotProductInteraction()(X), "features, dim"),
        (lambda: mm.MMOEBlock(["a"], mm.MLPBlock([2]), 0), "`num_experts`"),
        (lambda: mm.CGCBlock(["a", "a"], mm.MLPBlock([2])), "distinct"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("rank", [None, 2])
def test_the_cross_network(rank):
    block = built(mm.CrossBlock(3, low_rank_dim=rank))
    x = X
    for step in block.steps:
        x = X * dense(step.dense, x if rank is None else dense(step.down, x)) + x
    assert_allclose(block(X), x, atol=1e-5)
    assert block.count_params() == 3 * (4 + (16 if rank is None else 2 * 4 * rank))


def test_the_residual_block():
    block = built(mm.DenseResidualBlock(normalization=None, depth=2))
    x = X
    for step in block.steps:
        x = np.maximum(x + dense(step[0].dense, x), 0)
    assert_allclose(block(X), x, atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(2, 6), st.integers(1, 9), st.booleans())
def test_interactions_cover_each_pair_once(count, dim, with_self):
    fields = np.random.default_rng(count).normal(size=(3, count, dim)).astype("float32")
    pairs = (itertools.combinations_with_replacement if with_self else itertools.combinations)(
        range(count), 2
    )
    products = np.stack([fields[:, i] * fields[:, j] for i, j in pairs], 1)
    for inputs in (fields, {str(i): fields[:, i] for i in reversed(range(count))}):
        assert_allclose(
            mm.DotProductInteraction(self_interaction=with_self)(inputs), products.sum(2), atol=1e-5
        )
        if not with_self:
            assert_allclose(mm.FMPairwiseInteraction()(inputs), products.sum(1), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "matrices"),
    [("field_all", [0, 0, 0]), ("field_each", [0, 0, 1]), ("field_interaction", [0, 1, 2])],
)
def test_bilinear_interactions(kind, matrices):
    fields = RNG.normal(size=(2, 3, 4)).astype("float32")
    block = built(mm.DotProductInteraction(kind), fields)
    pairs = zip(itertools.combinations(range(3), 2), block.kernel.numpy()[matrices], strict=True)
    expected = [((fields[:, i] @ matrix) * fields[:, j]).sum(1) for (i, j), matrix in pairs]
    assert_allclose(block(fields), np.stack(expected, 1), atol=1e-5)


def mix(gate, x, experts, temperature=1.0):
    weights = np.exp(dense(gate.dense, x) / temperature)
    return np.einsum("ne,end->nd", weights / weights.sum(1, keepdims=True), np.stack(experts))


def test_mmoe_is_the_papers():
    block = built(mm.MMOEBlock(["a", "b"], mm.MLPBlock([3]), 4, gate_softmax_temperature=2.0))
    experts = [relu_mlp(expert, X) for expert in block.shared_experts]
    outputs = block(X)
    assert len(experts) == 4 and list(outputs) == ["a", "b"]
    for task, gate in zip("ab", block.gates, strict=True):
        assert_allclose(outputs[task], mix(gate, X, experts, 2.0), atol=1e-6)


def test_ple_is_the_papers():
    block = built(mm.PLEBlock(2, ["a", "b"], mm.MLPBlock([3]), num_task_experts=2))
    a = b = shared = X
    for level in block:
        of_a = [relu_mlp(expert, a) for expert in level.task_experts[:2]]
        of_b = [relu_mlp(expert, b) for expert in level.task_experts[2:]]
        common = [relu_mlp(level.shared_experts[0], shared)]
        a, b = mix(level.gates[0], a, of_a + common), mix(level.gates[1], b, of_b + common)
        if level is block[0]:
            shared = mix(level.gates[2], shared, of_a + of_b + common)
    outputs = block(X)
    assert list(outputs) == ["a", "b"]
    assert_allclose(np.stack(list(outputs.values())), [a, b], atol=1e-6)


def test_gates_report_their_mean_weights():
    block = mm.MMOEBlock(["a"], mm.MLPBlock([3]), 2, enable_gate_weights_metrics=True)
    with mm.BatchContext({}, {}):
        block(X)
    expected = keras.ops.softmax(dense(block.gates[0].dense, X)).numpy().mean(0)
    assert_allclose([metric.result() for metric in block.metrics], expected, atol=1e-6)
