"""Two named inputs, and two outputs with weighted losses and metrics of their own."""

import common
import keras
from keras import layers

strategy = common.strategy()
keras.utils.set_random_seed(0)
x, price = common.regression(80)  # Keras's own logs of each output miscount a short batch.
_, kind = common.classification(80)

with strategy.scope():
    left, right = keras.Input((3,), name="left"), keras.Input((1,), name="right")
    hidden = layers.Dense(8, activation="tanh")(layers.concatenate([left, right]))
    outputs = {
        "price": layers.Dense(1, name="price")(hidden),
        "kind": layers.Dense(3, activation="softmax", name="kind")(hidden),
    }
    model = keras.Model({"left": left, "right": right}, outputs)
    model.compile(
        keras.optimizers.SGD(0.05),
        loss={"price": "mse", "kind": "sparse_categorical_crossentropy"},
        loss_weights={"price": 0.3, "kind": 1.0},
        metrics={"price": ["mae"], "kind": ["accuracy"]},
    )
features, targets = {"left": x[:, :3], "right": x[:, 3:]}, {"price": price, "kind": kind}
history = model.fit(
    features, targets, batch_size=16, shuffle=False, epochs=2, callbacks=common.callbacks()
)
common.report(model, history)
