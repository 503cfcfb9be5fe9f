"""Building a source from an encoded table."""

from dataclasses import replace

from fedgap.client.sources.base import SourceConfig
from fedgap.client.sources.file.encoded_table import EncodedTable, load_encoded_table
from fedgap.client.sources.file.groups import GroupPool
from fedgap.client.sources.file.options import FileOptions
from fedgap.client.sources.file.paths import locate_inputs
from fedgap.client.sources.file.target import TargetKind
from fedgap.client.sources.partition import group_rows
from fedgap.client.sources.pool import MIN_SUMMARIZED_ROWS, RowPool, build_pool_population
from fedgap.client.sources.source import Source
from fedgap.protocol.errors import InputError
from fedgap.protocol.tables.formats import describe_setting

_TASKS: dict[str, TargetKind] = {"linear": "number", "regression": "number"}
_TASKS |= {"logistic": "classes", "classification": "classes"}
_SCALER_NOTE = (
    "The constants that standardize and impute come from each dataset's training rows, those of "
    "all its clients together. They count as preamble, and cost no bits."
)


def load_table(options: FileOptions, config: SourceConfig) -> EncodedTable:
    """Return the encoded table of `options`, from this process's cache if possible.

    Raises:
        InputError: The files are invalid, or nothing defines the clients.
    """
    inputs = locate_inputs(options.path, config.study_directory)
    if len(inputs) == 1 and not (options.client_column or options.partition or config.clients):
        raise InputError(
            "data: say who the clients are. If a column names them, "
            f"{describe_setting('client_column', 'COLUMN')}. To partition the rows at random, "
            f"{describe_setting('partition', 'iid')}. Or give one file a client."
        )
    target_kind = (
        "none"
        if config.model_kind == "mean"
        else _TASKS.get(options.task or config.model_kind, "either")
    )
    return load_encoded_table(options, inputs, target_kind)


def open_table(options: FileOptions, config: SourceConfig) -> Source:
    """Return the source for `options`, partitioning the rows if the table defines no clients."""
    table = load_table(options, config)
    if table.clients:
        names, member_rows = table.clients.categories, group_rows(table.clients.values)
    else:
        targets, spec = table.target.values, table.spec
        arguments = spec.class_count, len(targets), config.client_count, config.seed, table.groups
        partitions = options.partition_rows(targets if spec.has_target else None, *arguments)
        names, member_rows = tuple(partitions), [*partitions.values()]
    pool = RowPool(
        table.features,
        table.target.values,
        member_rows,
        table.file_row_indices,
        table.row_indices,
        table.scaling,
    )
    row_counts = [*map(len, member_rows)]
    if table.groups is None:
        population = build_pool_population(config, names, row_counts)
    else:
        pool = GroupPool(pool, table.groups, names, config)
        population = pool.population

    notes = [*table.warnings, *[_SCALER_NOTE] * bool(table.scaling), *population.notes]
    if not table.clients and ":" not in (options.partition or ""):
        partition = options.partition or "iid"
        notes.append(f"The clients are made up: the rows were partitioned {partition}.")
    if small_client_count := sum(size < MIN_SUMMARIZED_ROWS for size in population.samples):
        notes.append(
            f"{small_client_count:,} of the clients train on under {MIN_SUMMARIZED_ROWS} rows. "
            "Their messages and risks can give those rows away, and there is no comparison with a "
            "constant, since its sums would. To leave them out, "
            f"{describe_setting('min_rows', 2 * MIN_SUMMARIZED_ROWS)}."
        )
    population_fields = {
        "loss_unit": table.target.loss_unit,
        "constant_bits": 64 * (table.spec.feature_count + 2) if table.scaling else 0,
        "inputs": table.checksums,
        "details": table.details | {"client_rows": row_counts, "dealt": not table.clients},
        "notes": tuple(notes),
    }
    standardizes_by_default = options.standardize and "standardize" not in options.model_fields_set
    spec = replace(table.spec, has_rescaled_codes=standardizes_by_default and table.has_codes)
    return Source.from_pool(spec, population.model_copy(update=population_fields), lambda: pool)
