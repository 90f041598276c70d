"""What checkpoints, weight files and federated clients store of a model, and how they recognise it again."""
