"""A learning rate that warms up, and then falls along a cosine."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, y = common.regression()
schedule = keras.optimizers.schedules.CosineDecay(
    0.01, decay_steps=8, warmup_target=0.1, warmup_steps=3
)

with strategy.scope():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, activation="tanh"), layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(schedule, momentum=0.9), "mse")
history = model.fit(x, y, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks())
common.report(model, history, rate=model.optimizer.learning_rate.numpy())
