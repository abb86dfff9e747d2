"""One output never holds the answers of two models, and a table's data is no option."""

import json

import mlflow
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.batch import resuming
from mlflow_stoker.batch.selection import Selection
from mlflow_stoker.catalog import task_named
from mlflow_stoker.settings import Settings
from tests.support.adapters import write_adapter
from tests.support.batch import column, score

WEATHER = {"Note": ["hot"], "Temperature": [1.5], "System": ["Cooling"], "seed": [3], "Stop": ["a"]}


@pytest.fixture
def generator(saved, tiny):
    return saved(tiny(), max_tokens=4)


@pytest.fixture
def stopped(tmp_path):
    """The command of a job that has scored its first row of three, and its checkpoint."""

    def stop(model, *options, name="prompt"):
        source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
        rows = ({name: text, "Seed": 7} for text in ("hot", None, "hot"))
        source.write_text("\n".join(map(json.dumps, rows)))
        command = (model, source, output, "--checkpoint-rows", 1, *options)
        assert "Row 2: " in score(*command, "--on-error", "raise").stderr
        return command, tmp_path / "out.jsonl.stoker"

    return stop


@pytest.mark.parametrize("task", ["text-generation", "llm/v1/chat"])
@pytest.mark.parametrize("way", ["column", "template", "map"])
def test_a_table_whose_text_is_named_gives_only_the_options_that_are_mapped(task, way):
    task = task_named(task)
    given = ("Note" if way == "column" else None, "{Note}" if way == "template" else None)
    text = {task.columns.required[0]: "Note"} if way == "map" else {}
    for mapped in ({}, {"seed": "seed"}):
        binding = Selection(task, *given, text | mapped).bind([*WEATHER, "SYSTEM"])
        assert sorted(binding.sources) == ["Note", *mapped]


@pytest.mark.parametrize(("given", "more"), [([], []), (["option_columns"], ["Temperature"])])
def test_listed_option_columns_are_found_as_a_spreadsheet_spells_them(given, more):
    task = task_named("text-generation")
    params = task.Params(template="{Note}", option_columns=["max_tokens", "temperature"])
    binding = Selection(task, None, None, None, given, params).bind([*WEATHER, "Max Tokens"])
    assert sorted(binding.sources) == ["Max Tokens", "Note", *more]


def test_an_image_and_a_second_text_are_no_options():
    for task, other in (("image-text-to-text", "image"), ("text-classification", "text_pair")):
        binding = Selection(task_named(task), "Note", None).bind([*WEATHER, other])
        assert binding.sources == ["Note", other]


def test_a_template_reads_only_the_option_columns_that_are_named(generator):
    table, params = pd.DataFrame(WEATHER).rename(columns=str.lower), {"template": "{note}"}
    table["max_tokens"] = 2
    with stoker.load_model(generator) as model:
        wanted = model.predict("hot")["text"].tolist()
        assert model.predict(table, params)["text"].tolist() == wanted
        listed = params | {"option_columns": ["max_tokens"]}
        assert model.predict(table, listed)["completion_tokens"].tolist() == [2]
        with pytest.raises(stoker.InputError, match="`option_columns` has 'heat'"):
            model.predict(table, params | {"option_columns": ["heat"]})
    assert stoker.RayPredictor(generator, params=params)(table)["text"].to_pylist() == wanted
    for options in (
        {"params": listed},
        {"params": params, "column_map": {"max_tokens": "max_tokens"}},
    ):
        found = stoker.RayPredictor(generator, **options)(table)
        assert found["completion_tokens"].to_pylist() == [2]


@pytest.mark.parametrize("task", ["text-generation", "llm/v1/completions"])
def test_a_temperature_in_degrees_is_its_rows_error(saved, tiny, tmp_path, task):
    (tmp_path / "in.csv").write_text("prompt,Temperature\nhot,2\nhot,31.5\n")
    result = score(saved(tiny(), task=task, max_tokens=4), tmp_path / "in.csv", tmp_path / "o.csv")
    assert result.stdout == "1 rows scored, 1 failed.\n"
    assert "Row 2: The row's `temperature` is 31.5" in result.stderr


def test_files_and_ray_mark_the_rows_that_were_truncated(saved, tiny, tmp_path):
    uri, table = saved(tiny("bert")), pd.DataFrame({"text": ["cat", "a " * 600]})
    table.to_csv(tmp_path / "in.csv", index=False)
    score(uri, tmp_path / "in.csv", tmp_path / "out.jsonl")
    assert column(tmp_path / "out.jsonl", "truncated") == [False, True]
    assert stoker.RayPredictor(uri)(table)["truncated"].to_pylist() == [False, True]


def test_a_new_setting_counts_as_changing_answers():
    class Later(Settings):
        flavour: str = "plain"

    assert Settings.model_fields.keys() >= resuming.KEEP_ANSWERS
    assert resuming.compared_settings(Later(replicas=2), {}) == {}
    assert resuming.compared_settings(Later(flavour="new"), {}) == {"flavour": "new"}


def test_a_context_that_the_planner_shortens_is_refused_until_it_is_named(generator, stopped):
    command, _ = stopped(generator)
    assert "Pass --max-context 512" in score(*command, "--kv-cache-memory", "128KiB").stderr
    assert score(*command, "--max-context", 512).stdout == "2 rows scored, 1 failed.\n"


@pytest.mark.parametrize("before", ["float32", "bfloat16", None])
def test_a_job_from_before_products_in_integers_is_not_finished_with_them(
    generator, stopped, before
):
    command, folder = stopped(generator, "--quantization", "int8")
    record = json.loads(begun := (folder / "job.json").read_text())
    loaded = record.pop("loaded")
    assert loaded.pop("integers")
    record |= {"loaded": loaded | {"dtype": before}} if before else {}
    (folder / "job.json").write_text(json.dumps(record))
    if before == "float32":
        assert "Pass --dtype float32" in score(*command).stderr
        command += ("--dtype", "float32")
    else:
        assert "arithmetic" in score(*command).stderr
        (folder / "job.json").write_text(begun)
    assert score(*command).stdout == "2 rows scored, 1 failed.\n"


def test_an_adapter_that_is_saved_again_is_refused(generator, tiny, stopped, tmp_path):
    folder = write_adapter(tmp_path / "tuned", tiny(), r=2)
    command, _ = stopped(generator, "--adapters", f"a={folder}", "--param", "adapter=a")
    write_adapter(folder, tiny(), r=3)
    assert "adapters changed" in score(*command).stderr


def test_a_job_keeps_its_adapter_and_its_prompt_when_their_aliases_move(
    generator, tiny, tracking, stopped, tmp_path
):
    client = mlflow.MlflowClient()
    client.create_registered_model("a")
    for rank in (1, 2):
        adapter, path = write_adapter(tmp_path / f"r{rank}", tiny(), r=rank), tmp_path / f"m{rank}"
        stoker.save_model(adapter, path, base=generator, merge=False, pip_requirements=[])
        client.create_model_version("a", str(path))
        client.register_prompt("p", "Say " * rank + "{{prompt}}")

    def point_at(version):
        client.set_registered_model_alias("a", "live", str(version))
        client.set_prompt_alias("p", "live", version)

    point_at(1)
    options = ("--adapters", "a=models:/a@live", "--template", "prompts:/p@live")
    command, _ = stopped(generator, *options, "--param", "adapter=a")
    point_at(2)
    assert score(*command).stdout == "2 rows scored, 1 failed.\n"
    for name in ("text", "prompt_tokens"):
        first, _, last = column(command[2], name)
        assert first == last
    for moving in (
        {"adapters": {"a": "models:/a@live"}},
        {"template": "prompts:/p@live"},
        {"params": {"template": "prompts:/p@latest"}},
    ):
        with pytest.raises(stoker.SettingsError, match=r"mix versions.*:/[ap]/2"):
            stoker.RayPredictor(generator, **moving)


def test_an_old_job_keeps_its_option_columns_and_its_result_columns(saved, tiny, stopped):
    model = saved(tiny(), max_tokens=4, temperature=1.0, truncation="left")
    command, folder = stopped(model, "--column", "q", "--column-map", "seed=Seed", name="q")
    record = json.loads((folder / "job.json").read_text())
    record |= {"format_version": 3, "column_map": None, "settings": {"truncation": "left"}}
    (folder / "job.json").write_text(json.dumps(record))
    part = folder / "000000000000.arrow"
    old = pa.ipc.open_file(part.read_bytes()).read_all()
    old = old.select([name for name in old.column_names if name != "truncated"])
    with pa.ipc.new_file(part, old.schema) as file:
        file.write_table(old)
    output = folder.rename(folder.with_name("out.parquet.stoker")).with_suffix("")
    assert score(*command[:2], output, *command[3:-2]).stdout == "2 rows scored, 1 failed.\n"
    first, _, last = pq.read_table(output).to_pylist()
    assert first == last and list(first) == ["q", "Seed", *old.column_names]
