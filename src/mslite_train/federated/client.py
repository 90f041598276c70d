"""The ClientApp: one round of training or evaluation for each message."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from flwr.app import ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from mslite_train.api.train_model import TrainModel, trainer_of
from mslite_train.arguments import check_flag, whole_number
from mslite_train.errors import InputError, InputTypeError, UnsupportedError
from mslite_train.federated import local_state, records
from mslite_train.system.files import Bytes, PathLike, path_of
from mslite_train.training.data import Arrays, data_of, length_of

if TYPE_CHECKING:  # Flower 1.30, the last for Python 3.10, has it elsewhere.
    from flwr.clientapp.typing import Mod

Opener: TypeAlias = Callable[[Context], TrainModel]
Loader: TypeAlias = Callable[[Context], object]

_SEEDS = 2**64


def client_app(
    model: PathLike | Bytes | Opener,
    data: Loader,
    *,
    validation_data: Loader | None = None,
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
        path_of(model)
    for name, loader in (("data", data), ("validation_data", data if validation_data is None else validation_data)):
        if not callable(loader):
            raise InputTypeError(f"{name} must be a function of Flower's Context, got {type(loader).__name__}.")
    if not isinstance(mods, Sequence) or not all(map(callable, mods)):
        raise InputTypeError(f"mods must be a list of Flower mods, got {mods!r}.")
    check_flag("statistics", statistics)
    check_flag("keep_optimizer", keep_optimizer)
    check_flag("sit_out", sit_out)
    client = _Client(
        source=model,
        data=data,
        validation_data=validation_data,
        epochs=whole_number("epochs", epochs, 1),
        seed=None if seed is None else whole_number("seed", seed, 0, _SEEDS - 1),
        statistics=statistics,
        keep_optimizer=keep_optimizer,
        sit_out=sit_out,
    )
    app = ClientApp(mods=list(mods))
    app.train()(client.train)
    app.evaluate()(client.evaluate)
    return app


@dataclass(frozen=True, kw_only=True)
class _Client:
    source: PathLike | Bytes | Opener
    data: Loader
    validation_data: Loader | None
    epochs: int
    seed: int | None
    statistics: bool
    keep_optimizer: bool
    sit_out: bool

    def train(self, message: Message, context: Context) -> Message:
        config = {name: value for record in message.content.config_records.values() for name, value in record.items()}
        if config.get("proximal-mu"):
            raise UnsupportedError("FedProx adds a term to the loss, which is fixed in a training graph. Use FedAvg.")
        epochs = whole_number("local-epochs", config.get("local-epochs", self.epochs), 1)
        number = whole_number("server-round", config.get("server-round", 0), 0)
        label, arrays = _arrays_of(message)
        with self._opened(arrays, context) as (model, key):
            data, count = _counted(model, self.data, context, "data")
            if not count:
                return _sitting_out(message, "training") if self.sit_out else _unchanged(message, label, arrays)
            if "lr" in config:
                model.learning_rate = config["lr"]  # type: ignore[assignment]
            seed = None if self.seed is None else (self.seed + number) % _SEEDS
            history = model.fit(data, epochs=epochs, seed=seed, verbose=0)
            local_state.keep(
                trainer_of(model), context, key, optimizer=self.keep_optimizer, statistics=not self.statistics
            )
            # In the server's order, since some strategies pair arrays by position.
            trained = records.to_record(records.weights_named(trainer_of(model), arrays))
        metrics = MetricRecord({"train_loss": history["loss"][-1], "num-examples": count})
        return Message(RecordDict({label: trained, "metrics": metrics}), reply_to=message)

    def evaluate(self, message: Message, context: Context) -> Message:
        if self.validation_data is None:
            return _sitting_out(message, "validation")
        with self._opened(_arrays_of(message)[1], context) as (model, _):
            data, count = _counted(model, self.validation_data, context, "validation_data")
            if not count:
                return _sitting_out(message, "validation")
            metrics = MetricRecord({**model.evaluate(data, verbose=0), "num-examples": count})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    @contextmanager
    def _opened(self, arrays: ArrayRecord, context: Context) -> Iterator[tuple[TrainModel, str]]:
        model = self.source(context) if callable(self.source) else TrainModel(self.source)
        if not isinstance(model, TrainModel) or model.closed:
            # The text goes to the server, so it must not quote what may be the model's bytes.
            got = "a closed one" if isinstance(model, TrainModel) else type(model).__name__
            raise InputTypeError(f"The model function must open a new TrainModel each time. It returned {got}.")
        with model:
            key = local_state.key_of(trainer := trainer_of(model))
            local_state.restore(trainer, context, key)
            records.receive(trainer, arrays, statistics=self.statistics)
            yield model, key


def _arrays_of(message: Message) -> tuple[str, ArrayRecord]:
    found = message.content.array_records
    if len(found) != 1:
        raise InputError(f"The server must send one ArrayRecord, as Flower's strategies do. It sent {list(found)}.")
    return next(iter(found.items()))


def _sitting_out(message: Message, kind: str) -> Message:
    """Every strategy leaves errors out. A reply of weight 0 would still move a median, or divide a mean by 0."""
    advice = " Differential privacy needs every client: see sit_out=False." * (kind == "training")
    return Message(Error(0, f"This client has no {kind} data, and sits the round out.{advice}"), reply_to=message)


def _unchanged(message: Message, label: str, arrays: ArrayRecord) -> Message:
    metrics = MetricRecord({"train_loss": 0.0, "num-examples": 0})
    return Message(RecordDict({label: arrays, "metrics": metrics}), reply_to=message)


def _counted(model: TrainModel, loader: Loader, context: Context, name: str) -> tuple[object, int]:
    """The loader's data and its number of samples."""
    given = loader(context)
    if _is_empty(given):
        return given, 0
    data = data_of(trainer_of(model), [given], name)
    if isinstance(data, Arrays):
        return given, len(data.rows)
    count = sum(len(piece.rows) for piece in data.pieces())
    return (lambda: loader(context)) if data.one_shot else given, count


def _is_empty(data: object) -> bool:
    if isinstance(data, Mapping | tuple | list):
        return all(map(_is_empty, data.values() if isinstance(data, Mapping) else data))
    return data is None or length_of(data) == 0
