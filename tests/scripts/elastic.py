"""Trains for 3 epochs of 4 batches, on any number of workers. Its argument is JSON.

The 98 rows make three batches of 32, which 3 workers can't share evenly, and one of 2, which leaves
a worker with nothing. `how` is "loop" or "fit".
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf
from replicas import use_logical_cpus

import resilient

BATCH, EPOCHS = 32, 3
switch = json.loads(sys.argv[1]).get
kind = switch("data")
if switch("two_replicas"):
    use_logical_cpus(2)
strategy = resilient.init()
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(98, 3)).astype("float32")
y = np.sin(x.sum(axis=1, keepdims=True))
rows = tf.data.Dataset.from_tensor_slices((x, y))
with strategy.scope():
    layers = [keras.Input((3,)), keras.layers.Dense(4, activation="tanh")]
    if switch("batch_norm"):
        layers.append(keras.layers.BatchNormalization(synchronized=True))
    model = keras.Sequential([*layers, keras.layers.Dense(1)])
    # Unlike Adam, this shows a gradient that is off by a factor.
    optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
    error = keras.metrics.Sum()


def make_input(epoch=None):
    if kind == "indexed":
        return resilient.data.indexed((x, y), BATCH)
    if kind == "generator":
        source = tf.data.Dataset.from_generator(
            lambda: zip(x, y, strict=True), output_signature=rows.element_spec
        )
        return source.shuffle(50, seed=1).batch(BATCH)
    if kind == "whole batches":
        return rows.shuffle(100).repeat(2).batch(BATCH, drop_remainder=True).take(4)
    if kind == "short inside":
        return rows.take(34).shuffle(100, seed=1).batch(BATCH).repeat(2)
    return rows.shuffle(100, seed=epoch).batch(BATCH).prefetch(2)


def replica_step(inputs, targets):
    if kind == "plain":
        context = tf.distribute.get_replica_context()
        mine = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
        inputs, targets = inputs[mine], targets[mine]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(model(inputs, training=True) - targets)) / BATCH
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    error.update_state(loss)


@tf.function(reduce_retracing=True)
def train_step(batch):
    strategy.run(replica_step, batch)


def distributed(data):
    as_it_is = kind in ("indexed", "plain")
    return data if as_it_is else strategy.experimental_distribute_dataset(data)


def loop():
    data, errors = distributed(make_input()), tf.Variable(tf.zeros(EPOCHS))
    state = {"model": model, "optimizer": optimizer, "error": error, "errors": errors}
    state |= {"data": data} if kind == "indexed" else {}
    with resilient.Loop("run", state, rescue="every_step") as loop:
        for epoch in loop.epochs(EPOCHS):
            error.reset_state()
            for batch in loop.batches(distributed(make_input(epoch)) if kind == "anew" else data):
                train_step(batch)
            errors[epoch].assign(error.result())
    return {"loss": errors.numpy().tolist()}


def fit():
    model.compile(optimizer, "mse", metrics=["mae"])
    if kind == "arrays":
        arguments = {"x": x, "y": y, "batch_size": BATCH, "validation_data": (x[:34], -y[:34])}
    else:
        data = distributed(make_input()) if kind == "distributed" else make_input()
        arguments = {"x": data, "validation_data": rows.take(34).batch(BATCH), "shuffle": False}
    callbacks = [
        keras.callbacks.ReduceLROnPlateau("val_loss", 0.5, patience=1, min_delta=100),
        keras.callbacks.EarlyStopping("val_loss", patience=9),
        keras.callbacks.CSVLogger("log.csv"),
        resilient.keras.PreemptionCheckpoint("run", rescue="every_step"),
    ]
    return model.fit(**arguments, epochs=EPOCHS, verbose=0, callbacks=callbacks).history


logs = {"loop": loop, "fit": fit}[switch("how")]()
weights = np.concatenate([weight.ravel() for weight in model.get_weights()])
print("result", json.dumps({**logs, "weights": weights.tolist()}, default=float))
