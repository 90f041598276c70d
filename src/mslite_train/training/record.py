"""What a checkpoint says of its run. docs/reference/formats.md has the fields."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from mslite_train.training.fingerprint import Tally
from mslite_train.training.history import Figures
from mslite_train.training.identity import Objective
from mslite_train.training.probes import Probe


@dataclass
class Origin:
    """Which run it is. A file of an earlier release has only `data` and `tally`, and nothing else is checked then."""

    data: str
    tally: Tally = field(default_factory=Tally)
    validation: str | None = None
    validation_tally: Tally = field(default_factory=Tally)
    holds_out_last_rows: bool = False  # As every validation_split of an earlier release did.
    network: dict[str, str] = field(default_factory=dict)
    training: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)  # These may change while the run has steps left.
    base: str | None = None
    objective: Objective | None = None
    # For each call of fit that began or resumed the run: a digest of the model's weights, and what it gave with them.
    starts: dict[str, Probe] = field(default_factory=dict)

    @property
    def first_start(self) -> str | None:
        return next(iter(self.starts), None)

    @property
    def is_old(self) -> bool:
        return self.objective is None


@dataclass
class Record:
    """Where a run stands."""

    seed: int
    origin: Origin = field(default_factory=lambda: Origin(""))
    given_rate: float | None = None  # The learning rate that the script gave the model.
    rate: float | None = None  # The same after callbacks, without a schedule.
    last_rate: float | None = None  # That of the last update, with a schedule.
    steps: int = 0
    batch_size: int | None = None
    masks: list[int] | None = None  # The seed of dropout, and the steps that it has counted.
    history: Figures = field(default_factory=Figures)
    # The epoch under way.
    position: int = 0
    order_seed: int | None = None
    loss_sum: float = 0.0
    term_sums: dict[str, float] = field(default_factory=dict)
    term_counts: dict[str, float] = field(default_factory=dict)  # How many labels of each loss have counted.
    best_epoch: int | None = None
    monitor: str | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    legend: dict[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """With only the names of the history's figures."""
        return vars(self) | {"origin": asdict(self.origin), "history": list(self.history.columns)}


def record_from(fields: dict[str, Any], history: Figures) -> Record:
    stored = dict(fields["origin"])
    stored.update({name: Tally(**stored[name]) for name in ("tally", "validation_tally")})
    stored.update(objective=Objective(**stored["objective"]))
    fields = fields | {"origin": Origin(**stored), "history": history}
    return Record(**fields)
