"""The ranking models for the shared save-and-restore test."""

import keras
from support.ranking import clicks, clicks_schema

import martlet.models as mm


def mlp(*sizes):
    return mm.MLPBlock(list(sizes), dropout=0.2)


def case(make, targets=("click",)):
    def build():
        frame = clicks(300)
        return make(clicks_schema(frame, targets)), frame

    return build


def wide_and_deep(schema):
    encodings = [mm.CategoryEncoding(schema), mm.HashedCrossAll(schema)]
    return mm.WideAndDeepModel(schema, mlp(8), wide_preprocess=encodings, wide_dropout=0.1)


def dlrm_by_hand(schema):
    bottom = mm.Continuous(schema).connect(mlp(8))
    inputs = mm.ParallelBlock({"embeddings": mm.Embeddings(schema, dim=8), "bottom": bottom})
    body = inputs.connect_with_shortcut(
        mm.DotProductInteractionBlock(), mm.Filter("bottom"), aggregation="concat"
    )
    return mm.Model(body.connect(mlp(8), keras.layers.BatchNormalization()), mm.BinaryOutput("click"))


def experts(make):
    def build(schema):
        click = mm.BinaryOutput("click", post=mm.ColumnBasedSampleWeight(binary_class_weights=(1, 2)))
        outputs = mm.OutputBlock(schema, model_outputs=[click], task_blocks=mlp(4))
        return mm.Model(mm.InputBlock(schema), make(outputs), outputs)

    return build


CASES = {
    "dlrm": case(lambda schema: mm.DLRMModel(schema, embedding_dim=8, top_block=mlp(8))),
    "dlrm_by_hand": case(dlrm_by_hand),
    "wide_and_deep": case(wide_and_deep),
    "dcn": case(lambda schema: mm.DCNModel(schema, 2, mlp(8), stacked=False, low_rank_dim=4), ["stars"]),
    "deepfm": case(lambda schema: mm.DeepFMModel(schema, 8, mlp(8))),
    "ncf": case(lambda schema: mm.NCFModel(schema, 8, mlp(8), embeddings_l2_reg=1e-4)),
    "mmoe": case(experts(lambda outputs: mm.MMOEBlock(outputs, mlp(8), 2)), ["click", "stars"]),
    "ple": case(experts(lambda outputs: mm.PLEBlock(2, outputs, mlp(8))), ["click", "device"]),
}
