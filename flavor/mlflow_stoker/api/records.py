"""Results as typed records, one for each row, for tables that are stored or shipped as Arrow."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from ..errors import InputError, StokerError
from ..params import Params
from ..services.output_processor import Row
from ..tasks.columns import Fields, blank, check_temperature
from ..tasks.task import Task
from .results import arrow_type
from .scorer import Scorer

Record = dict[str, Any]


def record_schema(task: type[Task], params: Params) -> pa.Schema:
    """An object's fields are sorted, as in MLflow's signature."""
    kinds: Fields = {**task.outputs(params), "error": "text"}
    kept = (name for name in kinds if name not in task.unrepeatable)
    return pa.schema([(name, arrow_type(kinds[name], sorted)) for name in kept])


def score_records(
    scorer: Scorer,
    rows: Sequence[Row | InputError],
    params: Params,
    first_row: int = 0,
    on_truncation: Callable[[int], None] | None = None,
    schema: pa.Schema | None = None,
) -> pa.Table:
    """All rows go to the engine in one call. One that is given as an error is recorded as such."""
    task = scorer.task
    schema, nothing = schema or record_schema(type(task), params), blank(task.outputs(params))
    records: list[Record] = [{}] * len(rows)

    def put(position: int, outcome: Record | StokerError) -> None:
        if not isinstance(outcome, StokerError):
            records[position] = task.stored(outcome)
        elif scorer.settings.on_error == "raise":
            raise type(outcome)(f"Row {first_row + position}: {outcome}")
        else:
            records[position] = nothing | {"error": str(outcome)}

    positions, good = [], []
    for position, row in enumerate(rows):
        if isinstance(row, InputError):
            put(position, row)
        elif refusal := _unstorable(task, row):
            put(position, refusal)
        else:
            positions.append(position)
            good.append(row)
    with closing(scorer.score(good, params, on_truncation)) as outcomes:
        for index, outcome in outcomes:
            put(positions[index], outcome)
    return pa.Table.from_pylist(records, schema)


def _unstorable(task: Task, row: Row) -> InputError | None:
    try:
        task.check_storable(row)
        if not task.tabular:  # a table task checks its own, since a template may quote it
            check_temperature(row)
    except InputError as error:
        return error.with_traceback(None)
    return None
