"""TFRecord files of uneven sizes, interleaved, and split by take and skip."""

import common
import keras
import numpy as np
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
table = np.concatenate(common.regression(89), axis=1)
for number, part in enumerate(np.split(table, [50, 70])):
    with tf.io.TFRecordWriter(f"{common.RANK}-{number}.tfrecord") as writer:
        for row in part:
            values = tf.train.Feature(float_list=tf.train.FloatList(value=row))
            features = tf.train.Features(feature={"row": values})
            writer.write(tf.train.Example(features=features).SerializeToString())


def parse(record):
    row = tf.io.parse_single_example(record, {"row": tf.io.FixedLenFeature([5], "float32")})["row"]
    return row[:4], row[4:]


files = tf.data.Dataset.list_files(f"{common.RANK}-*.tfrecord", shuffle=False)
rows = files.interleave(tf.data.TFRecordDataset, cycle_length=2).map(parse)

with strategy.scope():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse")
history = model.fit(
    rows.skip(16).batch(16),
    validation_data=rows.take(16).batch(16),
    epochs=2,
    callbacks=common.callbacks(),
)
common.report(model, history)
