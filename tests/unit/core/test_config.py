import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from support.ranking import batch, category, clicks, clicks_schema, fill, inside, randomize, through_json

import martlet.models as mm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAME = clicks(60)
SCHEMA = clicks_schema(FRAME, ["click", "stars", "device"])


def with_heads(make):
    weighted = mm.BinaryOutput("click", pre=mm.MLPBlock([3]), post=mm.ColumnBasedSampleWeight("stars"))
    outputs = mm.OutputBlock(SCHEMA, [weighted], task_blocks=mm.MLPBlock([2]))
    return mm.InputBlock(SCHEMA).connect(make(outputs), outputs)


BLOCKS = {
    "dlrm": lambda: mm.DLRMBlock(SCHEMA, top_block=mm.MLPBlock([3], dropout=0.1, normalization="batch_norm")),
    "dlrm of ids": lambda: mm.DLRMBlock(SCHEMA.without("price")),
    "fm": lambda: mm.FMBlock(SCHEMA, wide_logit_block=keras.layers.Dense(1)),
    "linear": lambda: mm.LinearBlock(
        SCHEMA, [mm.CategoryEncoding(SCHEMA), mm.HashedCrossAll(SCHEMA, 7)], "l2", 0.1
    ),
    "cross": lambda: mm.InputBlock(SCHEMA).connect(mm.CrossBlock(2, low_rank_dim=2), mm.DenseResidualBlock()),
    "pooling layer": lambda: mm.Embeddings(SCHEMA, 4, sequence_combiner=keras.layers.GRU(4)).connect(
        mm.L2Norm(), mm.DotProductInteraction("field_each")
    ),
    "filters": lambda: mm.InputBlock(SCHEMA, aggregation=None).connect_branch(
        mm.MLPBlock([2], filter=mm.Tags.USER),
        add_rest=True,
        post=keras.layers.Dropout(0.1),
        aggregation="concat",
    ),
    "ple": lambda: with_heads(
        lambda heads: mm.PLEBlock(2, heads, mm.MLPBlock([4]), gate_block=mm.MLPBlock([2]))
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_pickled_block_gives_the_same_outputs_and_lists_its_weights_alike(name):
    features = mm.sample_batch(mm.Dataset(FRAME, schema=SCHEMA), 8, include_targets=False)
    block = BLOCKS[name]()
    block(features)
    randomize(block)
    for table in inside(block, mm.EmbeddingTable):
        if table.schema and not table.col_schema.is_list:
            fill(table, FRAME[table.col_schema.name].unique().tolist())
    restored = pickle.loads(pickle.dumps(block))
    assert type(restored) is type(block)
    tf.nest.map_structure(assert_array_equal, restored(features), block(features))
    # An optimizer finds its slots by this order.
    for ours, theirs in zip(block.trainable_variables, restored.trainable_variables, strict=True):
        assert_array_equal(ours, theirs)


def test_a_table_in_two_distant_blocks_stays_one_table():
    left = mm.Embeddings(SCHEMA.select_by_name(["item", "user"]), aggregation="concat")
    right = mm.Embeddings(SCHEMA.select_by_name("item"), tables=[left["item"]], aggregation="concat")
    block = mm.ParallelBlock(left.connect(mm.MLPBlock([2])), right.connect(mm.MLPBlock([2])))
    for restored in (through_json(block), block.copy(), type(block).from_config(block.get_config())):
        assert restored[0][0]["item"] is restored[1][0]["item"] is not left["item"]


def test_a_frozen_inner_layer_stays_frozen():
    block = mm.InputBlock(SCHEMA).connect(mm.MLPBlock([2, 2]))
    block[1][0].trainable = block[0]["categorical"]["item"].trainable = False
    restored = through_json(block)
    assert [layer.trainable for layer in restored[1]] == [False, True]
    assert [table.trainable for table in restored[0]["categorical"]] == [True, False, True]


class Scaled(mm.Block):
    def __init__(self, schema, inner, factor=2.0):
        super().__init__()
        self.embeddings = mm.Embeddings(schema, 2, aggregation="concat")
        self.inner = inner
        self.factor = factor

    def call(self, inputs):
        return self.inner(self.embeddings(inputs)) * self.factor


def test_a_users_block_needs_neither_get_config_nor_registration_to_be_copied():
    block = Scaled(SCHEMA, keras.layers.Dense(3), factor=5.0)
    copy = block.copy()
    assert (type(copy), copy.factor, copy.inner.units) == (Scaled, 5.0, 3)
    assert copy.inner is not block.inner and copy.embeddings.schema == SCHEMA


def test_a_copy_has_empty_tables_except_the_frozen_ones():
    block = mm.Embeddings(SCHEMA, 2, trainable={"item": False})
    rows = fill(block["item"], ["a"])
    fill(block["user"], [1])
    copy = block.copy()
    assert len(copy["user"].table) == 0
    assert_array_equal(copy["item"].table.lookup(["a"])[0], rows["a"])


def test_columns_may_have_any_name():
    names = ["class_name", "config", "a b/c", "a_b/c", "名前", 'it\'s "x"']
    schema = mm.Schema(map(category, names))
    block = mm.ParallelBlock(
        mm.Embeddings(schema, dict.fromkeys(names, 2), aggregation="concat"),
        mm.LinearBlock(schema, [mm.CategoryEncoding(schema), mm.HashedCross(schema)]),
        aggregation="concat",
    ).connect(mm.BinaryOutput("was it/liked?"))
    features = batch(**{name: [1, 2] for name in names})
    assert tf.function(through_json(block))(features).shape == (2, 1)
    assert len({table.name for table in inside(block, mm.EmbeddingTable)}) == 13


def test_tensorflow_checkpoints_reach_the_layers_of_a_block(tmp_path):
    blocks = [mm.ParallelBlock(mm.MLPBlock([2]), mm.CrossBlock(), aggregation="concat") for _ in range(2)]
    x = np.ones((1, 3), "float32")
    for block in blocks:
        block(x)
    tf.train.Checkpoint(block=blocks[1]).read(tf.train.Checkpoint(block=blocks[0]).write(tmp_path / "c"))
    assert_array_equal(blocks[1](x), blocks[0](x))
