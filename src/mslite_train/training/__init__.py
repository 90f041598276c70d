"""The loop around `step`: batches, losses, schedules, callbacks and checkpoints."""
