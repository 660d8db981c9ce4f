"""A student that learns from labels and from a frozen teacher, in compute_loss."""

import common
import keras
from keras import layers, ops

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.classification()


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher
        self.hard = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.soft = keras.losses.KLDivergence()

    def call(self, x):
        return self.student(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        taught = ops.softmax(self.teacher(x, training=False) / 2)
        return 0.3 * self.hard(y, y_pred) + 0.7 * 4 * self.soft(taught, ops.softmax(y_pred / 2))


with strategy.scope():
    teacher = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dense(3)])
    teacher.trainable = False
    model = Distiller(keras.Sequential([keras.Input((4,)), layers.Dense(3)]), teacher)
    model.compile(keras.optimizers.SGD(0.1), metrics=[keras.metrics.SparseCategoricalAccuracy()])
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history)
