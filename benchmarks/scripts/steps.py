"""Step time with and without protection, in alternating blocks: steps.py ADAPTER MS ROUNDS"""

import itertools
import json
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import resilient
from resilient import hooks

hooks.observer = hooks.Observer()  # The harness would be told of every step, on the same cores.
adapter, target, rounds = sys.argv[1], float(sys.argv[2]) / 1000, int(sys.argv[3])
strategy = resilient.init()
SKIPPED = 12  # steps in which a new run makes its first save and finds its pace
width = 256 if target > 0.01 else 4
with strategy.scope():
    layers = [keras.layers.Dense(width, activation="relu") for _ in range(3 if width > 4 else 0)]
    model = keras.Sequential([keras.Input((width,)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
directories = (f"run-{number}" for number in itertools.count())


def replica_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


train_step = tf.function(lambda x: strategy.run(replica_step, [x]), reduce_retracing=True)


def block(rows, steps, protected):
    """The mean time of a step."""
    x, times = np.random.default_rng(0).normal(size=(rows, width)).astype("float32"), []
    if adapter == "keras":
        data = resilient.data.indexed((x, x[:, :1]), rows)
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda *_, **__: times.append(time.time())
        )
        ours = [resilient.keras.PreemptionCheckpoint(next(directories))] if protected else []
        model.fit(data, steps_per_epoch=steps, callbacks=[clock, *ours], verbose=0)
    else:
        x = tf.constant(x[::2])

        def train(numbers):
            for _ in numbers:
                times.append(time.time())
                train_step(x)

        if protected:
            with resilient.Loop(next(directories), {"model": model}) as loop:
                train(loop.steps(steps))
        else:
            train(range(steps))
    return float(np.diff(times[min(SKIPPED, steps // 2) :]).mean())


def agreed(number):
    return int(strategy.reduce("MEAN", strategy.run(lambda: tf.constant(float(number))), None))


rows = 512 if width > 4 else 2
for _ in range(3 if width > 4 else 0):
    rows = agreed(rows * target / block(rows, 16, False)) // 2 * 2 + 2
steps = SKIPPED + agreed(0.7 / block(rows, 40, False))
samples = {"bare": [], "ours": []}
for number in range(rounds):
    for side in sorted(samples, reverse=number % 2):
        samples[side].append(block(rows, steps, side == "ours"))
if resilient.Cluster.from_env().is_chief:
    print("RESULT", json.dumps(samples))
