from pathlib import Path

from harness.util import durable


def test_a_rename_is_retried_while_the_system_denies_it(tmp_path, monkeypatch):
    target = tmp_path / "file"
    real = Path.replace
    denials = [PermissionError(13, "in use")] * 3
    target.write_bytes(b"old")

    def replace(source, to):
        if denials:
            assert target.read_bytes() == b"old"
            raise denials.pop()
        return real(source, to)

    monkeypatch.setattr(Path, "replace", replace)
    durable.replace(target, b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]
