"""The fuzzer of files, in short."""

from tests.soak.fuzz_files import run


def test_a_damaged_file_is_read_or_refused_in_our_own_words():
    outcomes = run(seed=0, cases=600)
    assert min(outcomes["read"], outcomes["refused"]) > 100
