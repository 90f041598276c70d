"""Builds a Flower ClientApp that trains or evaluates a model for each message from the server."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_flag, check_integer
from mslite_train.errors import InputError, InputTypeError, UnsupportedError
from mslite_train.federated import local_state, records
from mslite_train.system.files import Bytes, PathLike, path_of
from mslite_train.training.batching.data import Arrays, data_of, length_of

if TYPE_CHECKING:  # Flower 1.30, the last for Python 3.10, has it elsewhere.
    from flwr.clientapp.typing import Mod

ModelFunction: TypeAlias = Callable[[Context], TrainModel]
DataFunction: TypeAlias = Callable[[Context], object]

_SEED_LIMIT = 2**64  # fit takes seeds below this.


def client_app(
    model: PathLike | Bytes | ModelFunction,
    data: DataFunction,
    *,
    validation_data: DataFunction | None = None,
    epochs: int = 1,
    seed: int | None = None,
    statistics: bool = True,
    keep_optimizer: bool = False,
    sit_out: bool = True,
    mods: Sequence[Mod] = (),
) -> ClientApp:
    """A ClientApp that answers "train" and "evaluate" messages.

    `model` is a .ms training model's path or bytes, or a function of Flower's Context that opens a new TrainModel.
    `data` and `validation_data` are functions of the Context that return (x, y), other data that `fit` takes, or None.
    Without `statistics`, each client keeps batch norm's running statistics to itself. Without `keep_optimizer`, each
    round starts from the optimizer state in the model's file. A client without training data sits the round out.
    Without `sit_out` it sends the server's weights back, for strategies that drop a round that lacks a client.
    """
    if isinstance(model, TrainModel):
        raise InputTypeError(
            "Flower runs clients in other processes, which an open TrainModel cannot reach. "
            "Pass its file, or a function such as: lambda context: mt.TrainModel('net_train.ms')."
        )
    if not (callable(model) or isinstance(model, Bytes)):
        path_of(model)  # This raises unless it is a path.
    _check_data_function("data", data)
    if validation_data is not None:
        _check_data_function("validation_data", validation_data)
    if not isinstance(mods, Sequence) or not all(map(callable, mods)):
        raise InputTypeError(f"mods must be a list of Flower mods, got {mods!r}.")
    check_flag("statistics", statistics)
    check_flag("keep_optimizer", keep_optimizer)
    check_flag("sit_out", sit_out)
    client = _Client(
        source=model,
        data=data,
        validation_data=validation_data,
        epochs=check_integer("epochs", epochs, 1),
        seed=None if seed is None else check_integer("seed", seed, 0, _SEED_LIMIT - 1),
        statistics=statistics,
        keep_optimizer=keep_optimizer,
        sit_out=sit_out,
    )
    app = ClientApp(mods=list(mods))
    app.train()(client.train)
    app.evaluate()(client.evaluate)
    return app


def _check_data_function(argument: str, function: object) -> None:
    if not callable(function):
        raise InputTypeError(f"{argument} must be a function of Flower's Context, got {type(function).__name__}.")


@dataclass(frozen=True, kw_only=True)
class _Client:
    """The arguments of `client_app`, and the handlers of its messages. Each message opens the model anew."""

    source: PathLike | Bytes | ModelFunction
    data: DataFunction
    validation_data: DataFunction | None
    epochs: int
    seed: int | None
    statistics: bool
    keep_optimizer: bool
    sit_out: bool

    def train(self, message: Message, context: Context) -> Message:
        config = {name: value for record in message.content.config_records.values() for name, value in record.items()}
        if config.get("proximal-mu"):
            raise UnsupportedError("FedProx adds a term to the loss, which is fixed in a training graph. Use FedAvg.")
        epochs = check_integer("local-epochs", config.get("local-epochs", self.epochs), 1)
        server_round = check_integer("server-round", config.get("server-round", 0), 0)
        record_name, arrays = _server_arrays(message)
        with self._open_model(arrays, context) as (model, state_key):
            data, sample_count = _load_data(model, self.data, context, "data")
            if not sample_count and self.sit_out:
                return _sit_out(message, "training", " Differential privacy needs every client: see sit_out=False.")
            if not sample_count:
                return _training_reply(message, record_name, arrays, loss=0.0, sample_count=0)
            if "lr" in config:
                model.learning_rate = config["lr"]  # type: ignore[assignment]
            seed = None if self.seed is None else (self.seed + server_round) % _SEED_LIMIT
            history = model.fit(data, epochs=epochs, seed=seed, verbose=0)
            trainer = trainer_of(model)
            local_state.save(trainer, context, state_key, optimizer=self.keep_optimizer, statistics=not self.statistics)
            # The reply keeps the server's order, since some strategies pair arrays by position.
            trained = records.pack_weights(trainer, arrays)
        return _training_reply(message, record_name, trained, history["loss"][-1], sample_count)

    def evaluate(self, message: Message, context: Context) -> Message:
        if self.validation_data is None:
            return _sit_out(message, "validation")
        _, arrays = _server_arrays(message)
        with self._open_model(arrays, context) as (model, _):
            data, sample_count = _load_data(model, self.validation_data, context, "validation_data")
            if not sample_count:
                return _sit_out(message, "validation")
            metrics = MetricRecord({**model.evaluate(data, verbose=0), "num-examples": sample_count})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    @contextmanager
    def _open_model(self, arrays: ArrayRecord, context: Context) -> Iterator[tuple[TrainModel, str]]:
        """Yield the model with the server's weights and the client's own state, and the key of that state."""
        model = self.source(context) if callable(self.source) else TrainModel(self.source)
        if not isinstance(model, TrainModel) or model.closed:
            # The text goes to the server, so it must not quote what may be the model's bytes.
            got = "a closed one" if isinstance(model, TrainModel) else type(model).__name__
            raise InputTypeError(f"The model function must open a new TrainModel each time. It returned {got}.")
        with model:
            trainer = trainer_of(model)
            trainer.state.adapts_normalizations = False
            base_digest = records.base_digest_of(trainer)
            state_key = local_state.state_key(trainer, base_digest)
            local_state.restore(trainer, context, state_key)
            records.apply_arrays(trainer, arrays, base_digest, statistics=self.statistics)
            yield model, state_key


def _server_arrays(message: Message) -> tuple[str, ArrayRecord]:
    """Return the name and the contents of the message's one ArrayRecord."""
    by_name = message.content.array_records
    if len(by_name) != 1:
        raise InputError(f"The server must send one ArrayRecord, as Flower's strategies do. It sent {list(by_name)}.")
    return next(iter(by_name.items()))


def _training_reply(message: Message, record_name: str, arrays: ArrayRecord, loss: float, sample_count: int) -> Message:
    metrics = MetricRecord({"train_loss": loss, "num-examples": sample_count})
    return Message(RecordDict({record_name: arrays, "metrics": metrics}), reply_to=message)


def _sit_out(message: Message, kind_of_data: str, advice: str = "") -> Message:
    """Reply with an error, which every strategy leaves out.

    A reply of weight 0 would still move a median, or make a mean divide by 0.
    """
    reason = f"This client has no {kind_of_data} data, and sits the round out.{advice}"
    return Message(Error(0, reason), reply_to=message)


def _load_data(model: TrainModel, function: DataFunction, context: Context, argument: str) -> tuple[object, int]:
    """Return the client's data in a form that `fit` can read in every epoch, and its number of samples."""
    loaded = function(context)
    if _is_empty(loaded):
        return loaded, 0
    data = data_of(trainer_of(model), [loaded], argument)
    if isinstance(data, Arrays):
        return loaded, len(data.indices)
    sample_count = sum(len(batch.indices) for batch in data.source_batches())
    if data.is_one_shot:  # Counting has used the generator up.
        return lambda: function(context), sample_count
    return loaded, sample_count


def _is_empty(data: object) -> bool:
    if isinstance(data, Mapping):
        return all(_is_empty(part) for part in data.values())
    if isinstance(data, tuple | list):
        return all(_is_empty(part) for part in data)
    return data is None or length_of(data) == 0
