"""The script of the fixtures in tests/fixtures/interrupted: exact.py loop|keras

Every number is a short binary fraction, so no result depends on the processor. Never change what
it computes.
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import resilient

strategy = resilient.init()
x = (np.arange(64).reshape(32, 2) * 7 % 11 - 5).astype("float32")
data = resilient.data.indexed((x, x @ [[2.0], [-1.0]] + 0.3), global_batch_size=8)
with strategy.scope():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1 / 16, momentum=0.5), "mae")
options = {"save_every_steps": 2, "keep": 2, "rescue": "every_step"}

if sys.argv[1] == "keras":
    callback = resilient.keras.PreemptionCheckpoint("run", **options)
    model.fit(data, epochs=3, verbose=0, callbacks=[callback])
else:

    def replica_step(inputs, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.abs(model(inputs) - tf.cast(targets, "float32"))) / 8
        model.optimizer.apply(tape.gradient(loss, model.weights), model.weights)

    train_step = tf.function(lambda batch: strategy.run(replica_step, batch))
    with resilient.Loop("run", {"model": model, "data": data}, **options) as loop:
        for _ in loop.steps(12):
            train_step(next(data))
