"""The code behind `TrainModel.fit` and `evaluate`, and behind its files of weights. `loop.py` is the place to start."""
