"""A KerasTuner search of three trials, each with a run directory, and then a fit of the best."""

import common
import keras
import keras_tuner
from keras import layers

strategy = common.strategy()
x, y = common.regression()


def build(hp):
    keras.utils.set_random_seed(0)
    with strategy.scope():
        hidden = layers.Dense(hp.Int("units", 2, 16), activation="tanh")
        model = keras.Sequential([keras.Input((4,)), hidden, layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.05), "mse")
    return model


class Search(keras_tuner.RandomSearch):
    def run_trial(self, trial, **options):
        model = self.hypermodel.build(trial.hyperparameters)
        return model.fit(x, y, callbacks=common.callbacks(trial.trial_id), **options)


options = {"batch_size": 16, "shuffle": False, "epochs": 2}
tuner = Search(build, objective="val_loss", max_trials=3, seed=1, directory=f"tuner-{common.RANK}")
tuner.search(validation_data=common.regression(25, seed=1), **options)
trials = tuner.oracle.get_best_trials(3)

model = build(trials[0].hyperparameters)
history = model.fit(x, y, callbacks=common.callbacks("best"), **options)
units = [trial.hyperparameters["units"] for trial in trials]
common.report(model, history, units=units, scores=[trial.score for trial in trials])
