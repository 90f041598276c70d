"""The entry points: `make_trainable`, `convert` and `TrainModel`."""
