"""Peak memory of a growing table with Adagrad, against its raw bytes (key, row, accumulator)."""

import argparse

import keras
import tensorflow as tf
from measuring import Memory

import martlet.embeddings as de

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--keys", type=int, default=10_000_000)
parser.add_argument("--dim", type=int, default=16)
args = parser.parse_args()
BATCH = 10_000

layer, optimizer = de.DynamicEmbedding(args.dim, optimizer="adagrad"), keras.optimizers.SGD()


@tf.function
def train(first):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer((first + tf.range(BATCH, dtype=tf.int64)) * 7919))
    optimizer.apply(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables)


train(tf.constant(0, tf.int64))
with Memory() as memory:
    for first in range(0, args.keys, BATCH):
        train(tf.constant(first, tf.int64))
raw = len(layer.table) * (8 + 2 * 4 * args.dim)
print(f"{len(layer.table):,} keys: peak {memory.peak / 1e6:,.0f} MB, {memory.peak / raw:.2f}x the raw bytes")
