"""One plan for several models."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_stoker import DoesNotFitError, SettingsError
from mlflow_stoker.planning.multi_model import budgets, divide, sum_memory
from mlflow_stoker.planning.planner import solve
from mlflow_stoker.settings import Settings
from tests.support.planning import GIB, host, model


def encoder():
    small = model(4, 512)
    return replace(small, path="encode", units=tuple(replace(u, kv=0) for u in small.units))


def plans(hardware, values=None, **footprints):
    needs = {name: (each, Settings.of(values or {})) for name, each in footprints.items()}
    return {name: plan for name, (plan, _) in divide(needs, hardware).items()}


@settings(max_examples=20)
@given(
    st.lists(
        st.builds(model, st.integers(1, 8), st.sampled_from([512, 2048])), min_size=1, max_size=3
    ),
    st.lists(st.floats(1, 12), max_size=3),
    st.floats(1, 12),
)
def test_the_parts_never_add_up_to_more_than_the_host(footprints, gpus, cpu):
    hardware = host(*gpus, cpu=cpu)
    needs = {str(n): (each, Settings()) for n, each in enumerate([*footprints, encoder()])}
    try:
        parts = divide(needs, hardware).values()
    except DoesNotFitError as refusal:
        assert "Does not fit, by" in str(refusal)
        return
    for device, free in budgets(hardware).items():
        assert sum(budgets(share)[device] for _, share in parts) <= free
        assert all(
            plan.fits and sum_memory([plan])[device] <= share.budget(device)
            for plan, share in parts
        )


def test_caches_that_would_each_take_all_share_the_memory_equally():
    hardware = host(cpu=5)
    alone = solve(model(), hardware, Settings())
    first, second, _ = found = plans(hardware, a=model(), b=model(), c=encoder()).values()
    assert 2 * alone.devices[0].total > 5 * GIB
    assert first.kv_tokens == pytest.approx(second.kv_tokens, rel=0.01)
    assert sum_memory(found)["cpu"] == pytest.approx(5 * GIB, rel=0.01)


def test_with_room_to_spare_each_has_the_cache_that_it_would_have_alone():
    alone = solve(model(), host(), Settings())
    assert plans(host(), a=model(), b=encoder())["a"].kv_tokens == alone.kv_tokens


def test_two_models_take_a_gpu_each():
    found = plans(host(8, 8), a=model(), b=model()).values()
    assert sorted([device.name for device in plan.devices] for plan in found) == [
        ["cuda:0"],
        ["cuda:1"],
    ]


def test_a_refusal_names_the_model_and_what_would_fit():
    with pytest.raises(DoesNotFitError, match=r"(?s)cpu: .*\(a .*, b .*quantization='int8'"):
        plans(host(cpu=3.2), a=model(), b=model())
    with pytest.raises(SettingsError, match=r"b: `kv_cache_memory` does not apply.*--set"):
        plans(host(), {"kv_cache_memory": "1GiB"}, a=model(), b=encoder())
