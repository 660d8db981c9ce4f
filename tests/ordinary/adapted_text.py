"""A model that takes sentences, through an adapted TextVectorization layer."""

import common
import keras
import tensorflow as tf
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
WORDS = ["", "a", "fine", "dull", "film", "plot", "cast", "very", "not", "good"]
tokens = common.sequences()
texts = [" ".join(WORDS[token] for token in row) for row in tokens]
labels = (tokens == 2).any(1).astype("float32")
dataset = tf.data.Dataset.from_tensor_slices((texts, labels)).batch(16)

with strategy.scope():
    vectorization = layers.TextVectorization(max_tokens=12, output_sequence_length=6)
    vectorization.adapt(dataset.map(lambda text, label: text))
    model = keras.Sequential(
        [
            keras.Input((), dtype="string"),
            vectorization,
            layers.Embedding(12, 4),
            layers.GlobalAveragePooling1D(),
            layers.Dense(1, activation="sigmoid"),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(dataset, epochs=2, callbacks=common.callbacks())
common.report(model, history, vocabulary=vectorization.get_vocabulary())
