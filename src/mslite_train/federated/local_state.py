"""What a client keeps between rounds. Flower may start a new process for each message, so it lives in the Context."""

from __future__ import annotations

from flwr.app import Context

from mslite_train.federated.records import from_record, statistic_names, to_record
from mslite_train.train_model import TrainModel
from mslite_train.training.checkpoint import model_id


def key_of(model: TrainModel) -> str:
    """A device whose model is replaced must not take over the old one's state."""
    return f"mslite-train.{model_id(model._trainer)}"


def keep(model: TrainModel, context: Context, key: str, *, optimizer: bool, statistics: bool) -> None:
    trainer, running = model._trainer, statistic_names(model) if statistics else []
    with model._lock:
        state = trainer.state()
        names = [name for name in state if name in running or (optimizer and name not in trainer.roles.weights)]
        if names:
            context.state[key] = to_record({name: state[name] for name in names})


def restore(model: TrainModel, context: Context, key: str) -> None:
    if key in context.state:
        with model._lock:
            model._trainer.restore(from_record(context.state.array_records[key]))
