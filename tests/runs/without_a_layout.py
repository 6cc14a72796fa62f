"""python without_a_layout.py LIBRARY RUN [SAVE]: trains with a library that ckptd has no layout for.

It makes six saves or, given one, prints how far that has come and goes on.
"""

import sys
from pathlib import Path
from unittest.mock import MagicMock

import numpy
import torch

LOSSES = [0.9, 0.6, 0.3, 0.4, 0.5, 0.7, 0.8]


def stable_baselines(run, save):
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import CheckpointCallback
    from stable_baselines3.common.env_util import make_vec_env

    environment = make_vec_env("CartPole-v1")
    if save:
        model = PPO.load(save, environment)
        assert model.policy.optimizer.state
        print(model.num_timesteps)
    else:
        model = PPO("MlpPolicy", environment, n_steps=16, batch_size=16, n_epochs=1, seed=0)
    model.learn(32 if save else 6 * 32, CheckpointCallback(32, run), reset_num_timesteps=False)


def keras(run, save):
    import keras

    inputs = numpy.random.default_rng(0).normal(size=(8, 4)).astype("f4")
    if save:
        model = keras.saving.load_model(save)
        print(int(model.optimizer.iterations))
    else:
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(64), keras.layers.Dense(4)])
        model.compile("adam", "mse")
    score = keras.callbacks.LambdaCallback(on_epoch_end=lambda n, logs: logs.update(val_loss=LOSSES[n]))
    saver = keras.callbacks.ModelCheckpoint(f"{run}/epoch_{{epoch:02d}}-val_loss_{{val_loss:.2f}}.keras")
    done = int(model.optimizer.iterations) // 2
    model.fit(inputs, inputs, 4, 6, callbacks=[score, saver], initial_epoch=done, verbose=0)


def speechbrain(run, save):
    # Its wheel needs CUDA to be imported, and training and saving use none of it.
    sys.modules["torchaudio"] = MagicMock(__version__="2.11.0", __spec__=None)
    import speechbrain
    from speechbrain.utils.checkpoints import Checkpointer
    from speechbrain.utils.epoch_loop import EpochCounter

    class Brain(speechbrain.Brain):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0])

        def compute_objectives(self, predictions, batch, stage):
            return predictions.square().mean()

        def on_fit_start(self):
            super().on_fit_start()
            if save:
                assert self.optimizer.state and self.checkpointer.find_checkpoint().path == Path(save)
                print(counter.current)

        def on_stage_end(self, stage, loss, epoch):
            self.checkpointer.save_checkpoint(meta={"WER": LOSSES[epoch - 1]})

    model, counter = torch.nn.Linear(64, 64), EpochCounter(6)
    checkpointer = Checkpointer(run, {"model": model, "counter": counter})
    brain = Brain(
        {"model": model}, torch.optim.Adam, {}, {"device": "cpu", "noprogressbar": True}, checkpointer
    )
    brain.fit(
        counter, torch.utils.data.TensorDataset(torch.randn(8, 64)), train_loader_kwargs={"batch_size": 4}
    )


if __name__ == "__main__":
    library, run, *save = sys.argv[1:]
    globals()[library](run, save[0] if save else None)
