"""The keys of [data] for source `file`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from fedgap.client.sources.partition import PartitionConfig
from fedgap.protocol.config.objects import register_tables
from fedgap.protocol.config.study import Count


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _check_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(
            f'{name!r} is not a text encoding. Use a name such as "utf-8", "cp1250" or "gbk".'
        ) from None
    return name


Code = str | int | float
Names = Annotated[list[str], BeforeValidator(_wrap_scalar)]
Codes = Annotated[list[Code], BeforeValidator(_wrap_scalar)]
Paths = Annotated[Names | dict[str, str], BeforeValidator(register_tables)]


class FileOptions(PartitionConfig):
    """The input files, their parsing options, and the role of each column."""

    path: Paths  # files, glob patterns or in-memory tables; or a dict of them by client name
    sheet: str | Count | None = None  # of a workbook
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None  # of text files
    columns: Names | None = None  # for files without a header
    decimal: Literal[".", ","] | None = None
    missing: Codes | dict[str, Codes] = []
    text: Names = []  # categorical columns, even if they look numeric

    client_column: str | None = None
    group_column: str | None = None
    group_copies: bool = True  # duplicate rows that chance cannot explain form a group
    min_rows: Count | None = None  # clients with fewer rows are excluded

    target: str | Annotated[list[str], Field(min_length=1)] | None = None
    task: Literal["classification", "regression"] | None = None  # for an integer target
    threshold: float | None = None  # targets above it are the positive class
    positive: Codes | None = None  # these labels are the positive class
    features: Names | None = None  # None: every other column
    impute: bool = True  # False drops the rows that lack a feature
    standardize: bool = True

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if not self.path:
            raise ValueError("path names no file.")
        if self.threshold is not None and self.positive is not None:
            raise ValueError("set threshold or positive, not both.")
        is_binarized = self.threshold is not None or self.positive is not None
        if self.task == "regression" and is_binarized:
            raise ValueError('threshold and positive make classes, so task cannot be "regression".')
        if self.target is None and is_binarized:
            raise ValueError("threshold and positive need a target.")
        if self.partition and (self.client_column or self.min_rows):
            raise ValueError(
                "partition makes up the clients, so it goes with neither client_column nor min_rows."
            )
        if len(self.target_names) > 1 and (is_binarized or self.task == "classification"):
            raise ValueError("several targets must be numbers. Only one target can be a class.")
        return self

    @property
    def target_names(self) -> list[str]:
        """The names of the target columns."""
        return [self.target] if isinstance(self.target, str) else self.target or []
