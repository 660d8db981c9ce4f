"""The MNIST example's training, under our loop or TensorFlow's handler.

    mnist.py SIDE DIRECTORY [URL]

Each worker writes "pid step time" after every step to DIRECTORY/steps-RANK. Our checkpoints go
to the URL, if there is one.
"""

import atexit
import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "mnist"))

import digits
import keras
import numpy as np
import tensorflow as tf
from absl import flags
from net import build_model

side, directory = sys.argv[1], Path(sys.argv[2])
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
flags.FLAGS.mark_as_parsed()
theirs = side.startswith("tensorflow")
BATCH = 64

if not theirs:
    import resilient

    strategy = resilient.init()
else:
    from tensorflow.python.distribute.failure_handling import failure_handling_util

    failure_handling_util.on_gcp = lambda: False  # It would ask Google's metadata server.
    strategy = tf.distribute.MultiWorkerMirroredStrategy()

keras.utils.set_random_seed(0)
(images, labels), _ = digits.load()
with strategy.scope():
    model, optimizer = build_model(), keras.optimizers.Adam(1e-3)
    optimizer.build(model.trainable_variables)
record = open(directory / f"steps-{rank}", "a", buffering=1)  # noqa: SIM115


def replica_step(x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True), True)
        loss = tf.nn.compute_average_loss(losses, global_batch_size=BATCH)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


train_step = tf.function(lambda batch: strategy.run(replica_step, batch))

if not theirs:
    if side == "cold":  # It exits as abruptly as TensorFlow's side.
        atexit.register(os._exit, 143)
    data = resilient.data.indexed((images, labels), BATCH)
    location = sys.argv[3] if sys.argv[3:] else directory / "run"
    with resilient.Loop(location, {"m": model, "o": optimizer, "data": data}) as loop:
        for step in loop.steps(10**9):
            train_step(next(data))
            print(os.getpid(), step, time.time(), file=record)
else:
    checkpoint = tf.train.Checkpoint(model=model, optimizer=optimizer)
    manager = tf.train.CheckpointManager(checkpoint, directory / f"run-{rank}", max_to_keep=1)
    leave = sys.exit if side == "tensorflow, own exit" else os._exit
    config = tf.distribute.experimental.TerminationConfig(exit_fn=lambda: leave(143))
    handler = tf.distribute.experimental.PreemptionCheckpointHandler(
        strategy.cluster_resolver, manager, termination_config=config
    )
    for step in range(int(optimizer.iterations.numpy()), 10**9):
        rows = np.random.default_rng([step, rank]).integers(len(images), size=BATCH // 2)
        handler.run(train_step, (tf.constant(images[rows]), tf.constant(labels[rows])))
        print(os.getpid(), step, time.time(), file=record)
        if step % 100 == 99:  # about Young and Daly's interval for a kill every 30 s
            manager.save()
