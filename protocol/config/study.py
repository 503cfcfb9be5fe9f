"""The schema of a study: the configuration of a federation and its replicates."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from fedgap.protocol.config.components import (
    Options,
    create_unknown_key_error,
    get_config_keys,
    validate_config,
)
from fedgap.protocol.config.objects import register_object
from fedgap.protocol.errors import InputError


def _normalize_name(name: Any) -> Any:
    """Lowercase and strip a built-in name. Leave "module:callable" unchanged."""
    return name.strip().lower() if isinstance(name, str) and ":" not in name else name


def _validate_nonzero(value: float) -> float:
    if value == 0:
        raise ValueError("may be positive or negative, but not 0.")
    return value


NAMED_CELLS = "cells"  # the entry of [sweep] that lists cells by name


def broadcast_to_clients[Number: (int, float)](
    value: Number | list[Number], client_count: int, key: str
) -> list[Number]:
    """Return [client] values for the study key `key`, from one number or one per client.

    Raises:
        InputError: `value` is a list whose length is not `client_count`.
    """
    if not isinstance(value, list):
        return [value] * client_count
    if len(value) != client_count:
        raise InputError(
            f"{key}: {len(value)} numbers for {client_count} clients. Give one number, or one a client."
        )
    return value


Name = Annotated[str, BeforeValidator(_normalize_name)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
NonZero = Annotated[float, AfterValidator(_validate_nonzero)]


class ReplicatesTable(Options):
    """[replicates]: the number of federations, and how they are grouped."""

    datasets: int = Field(256, ge=1, le=10_000_000)
    runs: Count = 1
    precision: float | None = Field(None, gt=0, lt=1)
    shared_preamble: bool = False
    block: int | None = Field(None, ge=2, le=4096)
    compared: int | None = Field(None, ge=2, le=1024)


class ComponentTable(Options):
    """A table whose `naming_key` selects a component. Extra keys are that component's options."""

    model_config = ConfigDict(extra="allow")
    naming_key: ClassVar[str]

    @model_validator(mode="before")
    @classmethod
    def _register_objects(cls, values: Any) -> Any:
        return (
            {key: register_object(key, value) for key, value in values.items()}
            if isinstance(values, dict)
            else values
        )

    @property
    def options(self) -> dict[str, Any]:
        """The keys that are passed to the component."""
        return dict(self.model_extra or {})


class DataTable(ComponentTable):
    """[data]: the source of the clients' data."""

    naming_key = "source"
    source: Name
    samples: Count | list[Count] | Literal["all", "half"] | None = None
    pool: int | None = Field(None, ge=2)  # rows per client that a synthetic source draws once


class ModelTable(ComponentTable):
    """[model]: the model that is trained."""

    naming_key = "kind"
    kind: Name
    # Glob patterns for the names of the tensors that are never sent.
    private: Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = []


class ClientTable(ComponentTable):
    """[client]: the local training algorithm."""

    naming_key = "algorithm"
    algorithm: Name = "sgd"
    noise: NonNegative = 0.0


class ServerTable(ComponentTable):
    """[server]: the aggregation rule and client sampling."""

    naming_key = "algorithm"
    algorithm: Name = "fedavg"
    participation: float = Field(1.0, gt=0, le=1)
    dropout: float = Field(0.0, ge=0, lt=1)  # probability that a sampled client sends no update


class LinkTable(ComponentTable):
    """[uplink], and the base of [downlink]: the codec and its bit budget."""

    naming_key = "codec"
    codec: Name = "auto"
    bits: Count | list[Count] | None = None
    bits_per_parameter: Positive | list[Positive] | None = None
    error_feedback: bool | None = None  # the default depends on the model and the budget
    # Whether the codec receives the shapes of matrices. By default it does if they are large.
    shapes: bool | None = None

    @model_validator(mode="after")
    def _validate_single_budget(self) -> Self:
        if self.bits is not None and self.bits_per_parameter is not None:
            raise ValueError("set bits or bits_per_parameter, not both.")
        return self

    def compute_budgets(
        self, parameter_count: int, client_count: int, section: str
    ) -> list[int] | None:
        """Return [client] R, the bit budget of a message, or None if no budget is set.

        Raises:
            InputError: A list in the table `section` does not have `client_count` entries.
        """
        if self.bits_per_parameter is not None:
            rates = broadcast_to_clients(
                self.bits_per_parameter, client_count, f"{section}.bits_per_parameter"
            )
            return [math.floor(round(rate * parameter_count, 6)) for rate in rates]
        return (
            None
            if self.bits is None
            else broadcast_to_clients(self.bits, client_count, f"{section}.bits")
        )

    def compute_uniform_budget(self, parameter_count: int) -> int | None:
        """Return the bit budget of a link that has one for all clients, or None if none is set."""
        return min(self.compute_budgets(parameter_count, 1, "link") or (), default=None)

    def require_budget(self, section: str, *exempt_codecs: str) -> None:
        """Raise `InputError` if the codec has no budget, unless it is lossless or exempt."""
        has_budget = self.bits is not None or self.bits_per_parameter is not None
        if not has_budget and self.codec not in ("auto", "float32", *exempt_codecs):
            raise InputError(
                f"{section}.codec: {self.codec} needs a budget. Set bits or bits_per_parameter."
            )


class DownlinkTable(LinkTable):
    """[downlink]: also selects the recipients."""

    to: Annotated[Literal["all", "participants"], BeforeValidator(_normalize_name)] = "all"


class PrivacyTable(Options):
    """[privacy]: client-level differential privacy. An empty table disables it."""

    clip: Positive | None = None
    noise_multiplier: float | None = Field(None, ge=0, le=1e6)
    epsilon: float | None = Field(None, ge=1e-3, le=1e4)
    delta: float = Field(1e-5, ge=1e-12, lt=1)
    secret_sampling: bool = False
    noise_seed: int | None = Field(None, ge=0)  # reproducible noise; epsilon then covers no release

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        noise_key_count = (self.noise_multiplier is not None) + (self.epsilon is not None)
        if noise_key_count > 1:
            raise ValueError("set noise_multiplier or epsilon, not both.")
        has_seed = self.noise_seed is not None
        is_enabled = (
            noise_key_count or self.clip or self.secret_sampling or self.delta != 1e-5 or has_seed
        )
        if is_enabled and not (noise_key_count and self.clip):
            raise ValueError("set clip, and either noise_multiplier or epsilon.")
        return self

    @property
    def needs_secret(self) -> bool:
        """Whether the table enables noise without a `noise_seed`."""
        return bool(self.noise_multiplier or self.epsilon) and self.noise_seed is None


class LogTable(Options):
    """[log]: limits on what is scored and stored."""

    clients: int = Field(1000, ge=2)  # maximum scored clients; above it, a random sample is scored
    payloads: int | None = Field(None, ge=0)
    rows: int = Field(20_000, ge=0)  # maximum table rows on which a federation's models are scored


class AnalysisTable(Options):
    """[analysis]: settings that can be changed after the run."""

    lambda_: NonZero | list[NonZero] = Field(1.0, alias="lambda")
    alpha: NonZero | list[NonZero] = 1.0
    tolerance: Positive = 0.05
    specificity: float = Field(0.9, gt=0, lt=1)
    smoothness: Positive | None = None
    dimension: Positive | None = None
    delta: float | None = Field(None, ge=0, le=1)

    def check_clients(self, client_count: int) -> None:
        """Raise `InputError` if a list does not have `client_count` entries."""
        for key, value in (("lambda", self.lambda_), ("alpha", self.alpha)):
            if isinstance(value, list):
                broadcast_to_clients(value, client_count, f"analysis.{key}")


class Study(Options):
    """A study, with the keys and tables of its file: `Study(clients=4, data={...}, ...)`."""

    seed: int = Field(0, ge=0)
    clients: int | None = Field(None, ge=1, le=100_000)
    rounds: int = Field(20, ge=1, le=100_000)
    checkpoints: list[Count] | None = None
    references: list[
        Annotated[Literal["none", "pooled", "float32"], BeforeValidator(_normalize_name)]
    ] = []
    replicates: ReplicatesTable = Field(default_factory=ReplicatesTable)
    data: DataTable
    model: ModelTable
    client: ClientTable = Field(default_factory=ClientTable)
    server: ServerTable = Field(default_factory=ServerTable)
    uplink: LinkTable = Field(default_factory=LinkTable)
    downlink: DownlinkTable = Field(default_factory=DownlinkTable)
    privacy: PrivacyTable = Field(default_factory=PrivacyTable)
    log: LogTable = Field(default_factory=LogTable)
    analysis: AnalysisTable = Field(default_factory=AnalysisTable)
    sweep: dict[str, list[Any]] = {}

    @field_validator("sweep")
    @classmethod
    def _register_sweep_objects(cls, sweep: dict[str, list[Any]]) -> dict[str, list[Any]]:
        def register_nested(key: str, value: Any) -> Any:
            if isinstance(value, dict):
                return {
                    inner_key: register_nested(inner_key, item) for inner_key, item in value.items()
                }
            return register_object(key, value)

        return {
            key: [register_nested(key, value) for value in values] for key, values in sweep.items()
        }

    @model_validator(mode="before")
    @classmethod
    def _validate_tables(cls, values: Any) -> Any:
        """Validate each table separately, so that an error names the table and its key."""
        if not isinstance(values, dict):
            return values
        for key in values.keys() - cls.model_fields.keys():
            raise create_unknown_key_error("", key, get_config_keys(cls))
        return values | {
            name: validate_config(table, values[name], name)
            for name, table in TABLE_CLASSES.items()
            if isinstance(values.get(name), dict)
        }


TABLE_CLASSES: dict[str, type[Options]] = {
    name: field.annotation
    for name, field in Study.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Options)
}
