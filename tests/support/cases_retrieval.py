"""The retrieval and sequence models for the shared save-and-restore test."""

import keras
from support.retrieval import log, log_schema, sessions, sessions_schema

import martlet.models as mm


def mlp(*sizes):
    return mm.MLPBlock(list(sizes), dropout=0.2)


def on_log(make, ids="int"):
    def build():
        frame = log(300, ids)
        return make(log_schema(frame)), frame

    return build


def on_sessions(make, ids="int"):
    def build():
        frame = sessions(150, ids)
        return make(sessions_schema(frame)), frame

    return build


def encoders(schema):
    towers = [mm.Encoder(schema.select_by_tag(tag), mlp(8)) for tag in (mm.Tags.USER, mm.Tags.ITEM)]
    return mm.TwoTowerModel(*towers, schema=schema)


def recurrent(schema):
    embeddings = mm.Embeddings(schema[["item"]], 8, sequence_combiner=None)
    query = mm.Encoder(embeddings, keras.layers.Dropout(0.2), keras.layers.GRU(8, return_sequences=True))
    head, transform = mm.CategoricalOutput(embeddings["item"]), mm.SequencePredictNext(schema, "item")
    return mm.RetrievalModel(query=query, output=head, sequence_transform=transform)


def ranker_with_negatives(schema):
    return mm.Model(mm.InBatchNegatives(schema, 2), mm.InputBlock(schema), mlp(8), mm.BinaryOutput("click"))


CASES = {
    "two_tower": on_log(
        lambda s: mm.TwoTowerModel(s, mlp(16, 8), samplers=["in-batch", "uniform"]), "string"
    ),
    "two_encoders": on_log(encoders),
    "matrix_factorization": on_log(lambda schema: mm.MatrixFactorizationModel(schema, 8), "large"),
    "youtube_dnn": on_sessions(lambda schema: mm.YoutubeDNNRetrievalModel(schema, top_block=mlp(8))),
    "sasrec": on_sessions(lambda schema: mm.SASRecModel(schema, 8, n_layer=1), "string"),
    "bert4rec": on_sessions(
        lambda schema: mm.SASRecModel(schema, 8, n_layer=1, masking_prob=0.3, features=["user", "seconds"])
    ),
    "gru": on_sessions(recurrent),
    "ranker_with_negatives": on_log(ranker_with_negatives),
}
