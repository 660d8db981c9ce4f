"""A small net with Dropout, for machines that share no disk. Its argument is JSON.

That has the options of `Loop` or the callback, and the switches read below. Worker 0 writes
"pid step time" to `steps-0`. Steps are slow until the working folder has a file `hurry`.
"""

import json
import os
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import resilient

STEPS, EPOCH, BATCH = 400, 20, 12
options = json.loads(sys.argv[1])
directory, adapter, source = (options.pop(name) for name in ("directory", "adapter", "input"))
dropout = options.pop("dropout", 0.25)

strategy = resilient.init()
rank = resilient.Cluster.from_env().rank
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(60, 4)).astype("float32")
y = x.sum(axis=1, keepdims=True)


def pipeline(context):
    records = tf.data.Dataset.from_tensor_slices((x, y))
    records = records.shard(context.num_input_pipelines, context.input_pipeline_id)
    return records.shuffle(16, seed=1).repeat().batch(context.get_per_replica_batch_size(BATCH))


if source == "streamed":
    data = resilient.data.streamed(pipeline)
else:
    data = resilient.data.indexed((x, y), BATCH)
with strategy.scope():
    layers = [keras.Input((4,)), keras.layers.Dense(8, activation="tanh")]
    model = keras.Sequential([*layers, keras.layers.Dropout(dropout), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.001), "mse")


def note(step):
    if rank == 0:
        with open("steps-0", "a") as file:
            print(os.getpid(), step, time.time(), file=file)
    if not os.path.exists("hurry"):
        time.sleep(0.05 + (step / STEPS) ** 2 * 2)  # ever slower, so that the faults come in time


def replica_step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(model(inputs, training=True) - targets)) / BATCH
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


class Noting(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        note(int(model.optimizer.iterations.numpy()) - 1)


if adapter == "keras":
    callbacks = [Noting(), resilient.keras.PreemptionCheckpoint(directory, **options)]
    model.fit(data, epochs=STEPS // EPOCH, steps_per_epoch=EPOCH, verbose=0, callbacks=callbacks)
else:
    train_step = tf.function(lambda batch: strategy.run(replica_step, batch))
    state = {"model": model, "optimizer": model.optimizer, "data": data}
    with resilient.Loop(directory, state, **options) as loop:
        for step in loop.steps(STEPS):
            train_step(next(data))
            note(step)
