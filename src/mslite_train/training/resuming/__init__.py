"""Lets `fit` save a checkpoint, and go on from one that belongs to the same model and data."""
