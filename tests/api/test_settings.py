import sys

import pytest

from mlflow_stoker import InputError, SettingsError
from mlflow_stoker.devices.cgroups import container_headroom, cpu_limit
from mlflow_stoker.params import GenerationParams
from mlflow_stoker.settings import Settings


def test_arguments_beat_the_environment_which_beats_the_log(monkeypatch):
    monkeypatch.setenv("STOKER_MAX_CONTEXT", "20")
    monkeypatch.setenv("STOKER_MAX_SEQUENCES", "20")
    monkeypatch.setenv("STOKER_PORT", "tcp://kubernetes-sets-this")
    logged = {"max_context": 10, "max_sequences": 10, "max_queue": 10}
    settings = Settings.resolve(logged, {"max_context": 30, "max_queue": None})
    assert (settings.max_context, settings.max_sequences, settings.max_queue) == (30, 20, 10)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"max_contxt": 5}, "Did you mean 'max_context'"),
        ({"quantization": "int4"}, "Did you mean 'nf4'"),
        ({"device_map": "balnced"}, "Did you mean 'balanced'"),
        ({"device_map": {"lm_head": "gpu9"}}, "gpu9"),
        ({"max_memory": "15 gigs"}, "15GiB"),
        ({"max_memory": 0.9}, "not a size"),
        ({"replicas": 0}, "replicas=0"),
        ({"replicas": True}, "replicas=True"),
    ],
)
def test_a_bad_setting_is_refused_by_name(values, words):
    with pytest.raises(SettingsError, match=words):
        Settings.of(values)


def test_a_mistyped_variable_is_refused(monkeypatch):
    monkeypatch.setenv("STOKER_QUANTISATION", "int8")
    with pytest.raises(SettingsError, match=r"STOKER_QUANTISATION.*'quantization'"):
        Settings.resolve({}, {})


@pytest.mark.parametrize(
    "written",
    [{0: "1.5GiB", "cpu": "2 GB"}, "0=1.5GiB, cpu=2GB", '{"cuda:0": "1536MiB", "cpu": 2000000000}'],
)
def test_mappings_have_several_spellings(written):
    assert Settings.of({"max_memory": written}).max_memory == {
        "cuda:0": 3 * 2**29,
        "cpu": 2 * 10**9,
    }


@pytest.mark.parametrize(
    "values",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"stop": [""]},
    ],
)
def test_a_bad_param_is_refused_by_name(values):
    with pytest.raises(InputError, match=next(iter(values))):
        GenerationParams.of(values)


def test_a_containers_limit_counts_less_its_file_cache(tmp_path):
    for folder, limit in (("pod", "1000"), ("pod/app", "max")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "memory.max").write_text(limit)
        (tmp_path / folder / "memory.current").write_text("700")
        (tmp_path / folder / "memory.stat").write_text("anon 500\ninactive_file 200\n")
    (tmp_path / "membership").write_text("0::/pod/app\n")
    assert container_headroom(tmp_path, tmp_path / "membership") == [500]


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "max 100000", "job/cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000", "job/cpu.max": "400000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, sys.maxsize),
    ],
)
def test_a_containers_cpu_limit(tmp_path, files, threads):
    for name, text in (files | {"membership": "0::/job"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_limit(tmp_path, tmp_path / "membership") == threads
