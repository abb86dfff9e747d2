"""The package's way of reading and scoring a table, as tests reach it."""

from mlflow_stoker.api.frames import bind_frame
from mlflow_stoker.api.table import Binding, score_table, stored_schema


def rows_of(frame, inputs):
    """What the task is given for a frame."""
    batch, binding = bind_frame(frame, inputs)
    return binding.read_rows(batch)


def stored_results(scorer, rows, params):
    """What a batch job keeps for rows that are in the task's own columns."""
    task = type(scorer.task)
    binding = Binding({name: name for name in task.inputs(params).names})
    schema = stored_schema(task, params, scorer.settings.truncation)
    return score_table(scorer, rows, binding, params, schema, index=range(len(rows)))
