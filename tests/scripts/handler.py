"""A program written for TensorFlow's handler. Its argument is JSON: the switches read below."""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import tensorflow as tf

switch = json.loads(sys.argv[1]).get
api = switch("api", "ours")
if api == "tensorflow":
    from tensorflow.python.distribute.failure_handling import failure_handling_util

    # Or it would ask Google's metadata host where it is.
    failure_handling_util.on_gcp = lambda: False
    os.environ["GCE_METADATA_IP"] = "127.0.0.1:9"
    experimental = tf.distribute.experimental
else:
    from resilient import compat as experimental

    experimental._config._PRODUCT_NAME = Path("product_name")  # so that tests pass on any cloud

strategy = tf.distribute.MultiWorkerMirroredStrategy()
rank = strategy.cluster_resolver.task_id or 0
keras.utils.set_random_seed(0)
with strategy.scope():
    layers = [keras.Input((4,)), keras.layers.Dense(8, activation="tanh")]
    layers += [keras.layers.Dropout(switch("dropout", 0.25)), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    optimizer = keras.optimizers.Adam(0.01)
    if switch("built", False):
        optimizer.build(model.trainable_variables)
    seen = tf.Variable(  # Saving this one takes a collective.
        0.0,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )
checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer, seen=seen)


def replica_step(step):
    x = tf.random.stateless_normal([6, 4], [step, rank])
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - x[:, :1]))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    seen.assign_add(1.0)


distributed_step = tf.function(lambda step: strategy.run(replica_step, (step,)))


def train_step(step):
    if switch("op_error") == [rank, step]:
        tf.debugging.check_numerics(float("nan"), "the loss is on fire")
    distributed_step(tf.constant(step, tf.int32))


def misbehave(step):
    if switch("raise") == [rank, step]:
        raise RuntimeError("the loss is on fire")
    if switch("quit") == [rank, step]:
        sys.exit(3)
    if switch("sigterm") == [rank, step]:
        os.kill(os.getpid(), signal.SIGTERM)
    if [rank, step] in switch("slow", []):
        time.sleep(4)  # longer than the engine waits for a thread after a failure


def make_handler(directory):
    source = checkpoint
    if switch("manager", False):
        source = tf.train.CheckpointManager(checkpoint, f"{directory}-{rank}", max_to_keep=2)
    config = experimental.TerminationConfig(grace_period=switch("grace"))
    resolver = strategy.cluster_resolver
    return experimental.PreemptionCheckpointHandler(resolver, source, directory, config)


steps = switch("steps", 8)
if api == "loop":
    import resilient

    path = tf.train.latest_checkpoint("ckpt")
    checkpoint.restore(path).expect_partial().assert_existing_objects_matched()
    done = int(tf.train.load_variable(path, "checkpointed_runs/.ATTRIBUTES/VARIABLE_VALUE"))
    with resilient.Loop("run", {"checkpoint": checkpoint}) as loop:
        for step in loop.steps(steps - done):
            train_step(done + step)
else:
    if switch("earlier_handler", False):
        make_handler("earlier").run(lambda: None)
    handler = make_handler(switch("directory", "ckpt"))
    print("starts at", handler.total_run_calls)
    try:
        for step in range(handler.total_run_calls, steps):
            misbehave(step)
            handler.run(train_step, step)
            time.sleep(switch("pause", 0))
    except tf.errors.InvalidArgumentError as error:
        print("caught", error.message)
        sys.exit(7)
total = float(seen.numpy())
misbehave(steps)
values = b"".join(v.numpy().tobytes() for v in [*model.weights, *optimizer.variables])
print("result", hashlib.sha256(values).hexdigest(), total)
