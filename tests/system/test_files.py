import os
import stat

import pytest
from support import model_path, open_model, run_python

import mslite_train as mt

WRITERS = pytest.mark.parametrize("method", ["save", "export", "export_micro_weights"])


@WRITERS
@pytest.mark.parametrize("name", ["run-0.01", "no suffix", "модель 模型.ms", os.fsdecode(b"\xff.ms"), "n" * 255])
def test_exactly_that_name_with_ordinary_permissions(method, name, tmp_path):
    (tmp_path / "plain").touch()
    getattr(open_model("regressor_mse_adam"), method)(tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {name, "plain"}
    assert (tmp_path / name).stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert (tmp_path / name).stat().st_size >= 4 * 161


def test_a_link_is_followed_and_permissions_are_kept(tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    open_model("regressor_mse_adam").export(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert stat.S_IMODE((tmp_path / "target").stat().st_mode) == 0o600
    assert mt.Model(tmp_path / "target").inputs[0].shape == (32, 8)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "net.ms").write_text("old")
    done = run_python(f"""
        import resource
        from support import open_model
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        open_model("mlp_sgd").save({str(tmp_path / "net.ms")!r})
    """)
    assert "OSError" in done.stderr
    assert "net.ms" in done.stderr.splitlines()[-1]
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@WRITERS
def test_bad_places_raise_oserror(method, tmp_path):
    write = getattr(open_model("regressor_mse_adam"), method)
    with pytest.raises(FileNotFoundError, match="missing"):
        write(tmp_path / "missing" / "net.ms")
    with pytest.raises(IsADirectoryError):
        write(tmp_path)


@pytest.mark.parametrize("kind", [mt.Model, mt.TrainModel])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (bytes(range(50, 250)), "(not a|or) .ms file"),
        (b"\0\0\0\0TFL3", "(TFLite|damaged)"),
        (model_path("mlp_sgd").read_bytes()[:-1000], "cut short"),
        (model_path("mlp_sgd").read_bytes()[:9], "cut short"),
    ],
    ids=["empty", "random", "tflite", "cut", "header"],
)
def test_files_that_are_no_model(kind, content, message, tmp_path):
    (tmp_path / "bad.ms").write_bytes(content)
    with pytest.raises(mt.ModelError, match=f"bad.ms.*{message}"):
        kind(tmp_path / "bad.ms")
    with pytest.raises(mt.ModelError, match=message):
        kind(bytearray(content))


def test_missing_and_endless_files(tmp_path):
    with pytest.raises(FileNotFoundError):
        mt.TrainModel(tmp_path / "missing.ms")
    with pytest.raises(mt.ModelError, match=r"not a \.ms file"):
        mt.TrainModel("/dev/zero")
