"""A low-level loop with Sonnet, a hand-written optimizer, walkers and much randomness."""

import json
import random
import sys

import keras
import numpy as np
import sonnet as snt
import tensorflow as tf

import resilient

options = json.loads(sys.argv[1])
strategy = resilient.init()
rank = resilient.Cluster.from_env().rank
keras.utils.set_random_seed(0)


class Momentum(tf.Module):
    """Makes its slots in the first step."""

    def __init__(self):
        self.slots = []

    def apply(self, gradients, variables):
        if not self.slots:
            for variable in variables:
                self.slots.append(tf.Variable(tf.zeros_like(variable), trainable=False))
        for gradient, variable, slot in zip(gradients, variables, self.slots, strict=True):
            slot.assign(0.9 * slot + gradient)
            variable.assign_sub(0.01 * slot)


class Global:
    def __init__(self, get_state, set_state):
        self._get, self._set = get_state, set_state

    def get_state(self):
        return self._get()

    def set_state(self, state):
        self._set(state)


with strategy.scope():
    model, head = snt.nets.MLP([8, 4]), snt.Linear(1)  # Sonnet makes variables at the first call.
    adam, momentum = snt.optimizers.Adam(0.01), Momentum()
    energy = keras.metrics.Mean()
    accepted = tf.Variable(
        0.0,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )
    shared = tf.random.Generator.from_seed(1)
    seeds = keras.random.SeedGenerator(2)
own = tf.random.Generator.from_seed(rank)
walkers = tf.Variable(own.normal([6 + rank, 3]))
numpy_rng, python_rng = np.random.default_rng(rank), random.Random(rank)
legacy_rng = np.random.RandomState(rank)
dropout = snt.Dropout(0.5, seed=1)

draws = {
    "Generator in scope": lambda _: strategy.run(lambda: shared.normal([8])),
    "global Generator": lambda _: tf.random.get_global_generator().normal([8]),
    "SeedGenerator": lambda _: keras.random.normal([8], seed=seeds),
    "stateless": lambda step: tf.random.stateless_normal([8], [step, rank]),
    "NumPy Generator": lambda _: numpy_rng.normal(size=8),
    "RandomState": lambda _: legacy_rng.normal(size=8),
    "Random": lambda _: [python_rng.random() for _ in range(8)],
    "np.random": lambda _: np.random.normal(size=8),
    "random": lambda _: [random.random() for _ in range(8)],
}
if options.get("unsavable"):
    compiled = tf.function(lambda: tf.random.normal([8], seed=1))
    draws["unsavable eager op"] = lambda _: tf.random.normal([8])
    draws["unsavable compiled op"] = lambda _: compiled()
    draws["unsavable tf.nn.dropout"] = lambda _: tf.nn.dropout(tf.ones([8]), 0.5, seed=1)
    draws["unsavable snt.Dropout"] = lambda _: dropout(tf.ones([8]), is_training=True)
    draws["unsavable keras.random"] = lambda _: keras.random.normal([8])
    del draws["random"]  # Keras seeds its global generator from this.
tf.random.set_global_generator(tf.random.Generator.from_seed(3))
sums = {name: tf.Variable(tf.zeros([8])) for name in draws}


def replica_step(positions):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(head(model(positions)) - 1))
    gradients = tape.gradient(loss, [model.trainable_variables, head.trainable_variables])
    energy.update_state(loss)
    accepted.assign_add(tf.reduce_sum(tf.cast(positions > 0, tf.float32)))
    return gradients


@tf.function
def train_step():
    walkers.assign_add(0.1 * own.normal(walkers.shape))
    gradients = strategy.run(replica_step, (walkers.read_value(),))
    gradients = tf.nest.map_structure(lambda g: strategy.reduce("MEAN", g, None), gradients)
    # Sonnet's optimizers refuse to run inside this strategy's `run` or `scope`.
    adam.apply(gradients[0], model.trainable_variables)
    momentum.apply(gradients[1], head.trainable_variables)


state = {
    "networks": [model, head],
    "optimizers": [adam, momentum],
    "metrics": [energy, accepted],
    "walkers": walkers,
    "generators": [own, shared, seeds, numpy_rng, python_rng, legacy_rng],
    "globals": [
        tf.random.get_global_generator(),
        Global(np.random.get_state, np.random.set_state),
        Global(random.getstate, random.setstate),
    ],
    "sums": sums,
}
with resilient.Loop("run", state) as loop:
    for step in loop.steps(12):
        train_step()
        for name, draw in draws.items():
            sums[name].assign_add(tf.cast(draw(step), tf.float32))
print("totals:", float(energy.result()), float(accepted.read_value()))
