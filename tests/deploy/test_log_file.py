"""A deployment's log is bounded, and can be followed across a rotation."""

from mlflow_stoker.deploy.local import log_file


def test_rotation_bounds_the_log_and_a_reader_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_BYTES", 1000)
    monkeypatch.setattr(log_file, "_POLL", 0)
    log, lines = tmp_path / "web.log", [b"line %d\n" % number for number in range(1000)]
    reader, seen = log_file.read(log, follow=True), b""
    with log.open("ab", buffering=0) as writer:
        for start in range(0, len(lines), 10):
            writer.writelines(lines[start : start + 10])
            log_file.rotate(log)
            seen += next(reader)
    assert seen + next(reader) == b"".join(lines)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2200
    assert list(log_file.read(log, 100)) == [b"".join(lines[-100:])]
