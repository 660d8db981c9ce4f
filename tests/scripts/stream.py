"""Nine batches an epoch over two replicas, from a saved pipeline, a skipped one and Grain."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import grain
import tensorflow as tf

import resilient

options = json.loads(sys.argv[1])
rank = resilient.Cluster.from_env().rank
if options.get("mirrored"):
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
else:
    strategy = resilient.init()


def shard(context):
    records = tf.data.Dataset.range(18).batch(2)
    records = records.shard(context.num_input_pipelines, context.input_pipeline_id)
    return records.shuffle(9, seed=1).prefetch(1)


def with_other_tensors(batch):
    return batch, tf.ragged.range(batch), tf.sparse.from_dense(batch), tf.strings.as_string(batch)


def saved(context):
    return shard(context).map(with_other_tensors)


def slow_after_a_notice(batch):
    """Makes the skip in the second attempt get a notice, and last long enough to heed it."""
    global slow
    if notice_in_skip:
        if not slow:
            os.kill(os.getpid(), signal.SIGTERM)
        slow = True
        time.sleep(0.3)
    return batch


def in_python(batch):
    return tf.ensure_shape(tf.py_function(slow_after_a_notice, [batch], tf.int64), [None])


def skipped(context):
    return shard(context).map(in_python) if context.input_pipeline_id else shard(context)


slow = notice_in_skip = False
if options.get("notice_in_skip") and rank == 1:
    with Path("attempts").open("a") as attempts:
        notice_in_skip = attempts.tell() == 1
        attempts.write("x")

inputs = [resilient.data.streamed(saved), resilient.data.streamed(skipped)]
records = iter(grain.MapDataset.range(20)[rank::2].shuffle(seed=1).repeat().batch(2))
with strategy.scope():
    seen = tf.Variable(tf.zeros([2, 18]))
trail = tf.Variable(0, dtype=tf.int64)  # changes with the order of this worker's records


def count(batch):
    return tf.reduce_sum(tf.one_hot(batch, 18), 0)


with resilient.Loop("run", dict(inputs=inputs, grain=records, seen=seen, trail=trail)) as loop:
    for step in loop.steps(14):
        if step and step % 5 == 0:
            assert [next(data, None) for data in inputs] == [None, None]
            assert (seen.numpy() == step // 5).all(), seen
        batches = next(inputs[0])[0], next(inputs[1])
        counts = [strategy.reduce("SUM", strategy.run(count, (b,)), None) for b in batches]
        seen.assign_add(tf.stack(counts))
        local = [part for batch in batches for part in strategy.experimental_local_results(batch)]
        for record in [*tf.concat(local, 0).numpy(), *next(records)]:
            trail.assign((trail * 31 + record) % 1_000_003)
