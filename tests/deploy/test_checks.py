"""What an update may change, as its worker decides. Here that runs in this process."""

import shutil

import mlflow
import pytest

import mlflow_stoker as stoker
from mlflow_stoker.deploy.local import releases
from mlflow_stoker.deploy.local.checks import CompatibilityCheck
from mlflow_stoker.deploy.local.staging import plan_release, prune
from mlflow_stoker.deploy.local.state import Folder, Record
from mlflow_stoker.flavor.load import Planned
from tests.support.internals import smoke_test
from tests.support.sources import edit

CLASSIFIER = {"kind": "bert", "auto": "AutoModelForSequenceClassification"}
MOODS = CLASSIFIER | {"id2label": {0: "sad", 1: "glad"}}
BERT, NARROW = {"kind": "bert"}, {"kind": "bert", "hidden_size": 32}
OPENAI = {"task": "llm/v1/embeddings"}
OWN_CODE = """
import transformers

class Config(transformers.LlamaConfig):
    from_dict = transformers.LlamaConfig.from_dict
"""


@pytest.fixture
def update(deployer, tiny, saved):
    """Each model is the options of its checkpoint, and those of its saving."""
    (folder := Folder.named("web")).path.mkdir(parents=True)
    folder.write(Record("web", "127.0.0.1", 1))

    def update(checkpoint, logged, *, load=True, allow_breaking=False):
        uri = saved(tiny(**checkpoint), pip_requirements=[], **logged)
        release = releases.build_release(folder, folder.read().current, {None: uri}, {}, {})
        if load:
            lineup = plan_release(folder, release)
            compatibility = CompatibilityCheck(
                folder, release, lineup, allow_breaking=allow_breaking
            )
            compatibility.probe_old()
            ((name, planned),) = lineup.items()
            with stoker.Model(scorer := planned.load(name)):
                compatibility.check_answer(name, smoke_test(scorer))
        folder.write(Record("web", "127.0.0.1", 1, release))
        prune(folder)

    return update


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ((MOODS, {}), (MOODS, {"template": "{a}: {b}"}), "input columns lose text and gain a, b"),
        ((MOODS, {}), (CLASSIFIER, {}), "labels lose glad, sad and gain LABEL_0, LABEL_1"),
        ((MOODS, {"top_k": 2}), (MOODS, {}), r"result columns lose labels\[\]"),
        (({}, {"choices": ["a", "b"]}), ({}, {"choices": ["a", "b", "c"]}), "labels gain c"),
        (({}, {"choices": ["a", "b"]}), ({}, {"choices": ["b", "a"]}), "ordered scores lose a, b"),
        (({}, {}), ({"template": None}, {}), "routes lose /v1/chat/completions"),
        ((BERT, {}), (NARROW, {}), "vector widths lose 64 and gain 32"),
        ((BERT, OPENAI), (BERT, OPENAI | {"dimensions": 8}), "vector widths lose 64 and gain 8"),
    ],
)
def test_an_update_that_would_break_clients_needs_its_flag(update, old, new, words):
    update(*old, load=False)
    with pytest.raises(stoker.DeploymentError, match=f"would break: its {words}.*--allow-breaking"):
        update(*new)
    update(*new, allow_breaking=True)


def test_an_update_may_add_result_columns_and_reorder_labels(update):
    update(MOODS, {}, load=False)
    update(CLASSIFIER | {"id2label": {0: "glad", 1: "sad"}}, {"top_k": 2})


def test_widths_are_kept_so_that_the_old_model_is_not_loaded_again(update, monkeypatch):
    update(BERT, {})
    loaded, load = [], Planned.load
    monkeypatch.setattr(Planned, "load", lambda *a: loaded.append(a) or load(*a))
    with pytest.raises(stoker.DeploymentError, match="vector widths"):
        update(NARROW, {})
    assert len(loaded) == 1


def test_a_damaged_copy_does_not_stop_its_repair(update):
    update(BERT, {}, load=False)
    (config,) = Folder.named("web").releases.glob("*/config.json")
    config.write_text("{")
    update(BERT, {})
    assert not config.exists()


def test_consent_to_code_lasts_for_the_copy_that_has_served(update, tiny, saved, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    (source / "net.py").write_text(OWN_CODE)
    edit(source / "config.json", auto_map={"AutoConfig": "net.Config"})
    uri, folder = saved(source, trust_remote_code=True, pip_requirements=[]), Folder.named("web")
    release = releases.build_release(folder, None, {None: uri}, {}, {})
    with pytest.raises(stoker.SettingsError, match="trust_remote_code"):
        plan_release(folder, release)
    folder.write(Record("web", "127.0.0.1", 1, release))
    (planned,) = plan_release(folder, release).values()
    assert planned.engine_config.checkpoint.trust_remote_code


@pytest.mark.slow
def test_a_deployment_refuses_it_until_the_flag_is_given_and_rolls_back(deployer, saved, tiny):
    def width():
        return len(deployer.predict("web", [{"text": "a"}])["predictions"][0]["embedding"])

    deployer.create_deployment("web", saved(tiny(**BERT)), config={"port": 0})
    with pytest.raises(mlflow.MlflowException, match="would break"):
        deployer.update_deployment("web", saved(tiny(**NARROW)))
    assert width() == 64
    deployer.update_deployment("web", saved(tiny(**NARROW)), config={"allow_breaking": True})
    assert width() == 32
    deployer.update_deployment("web", config={"rollback": True})
    assert width() == 64
