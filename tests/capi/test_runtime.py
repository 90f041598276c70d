"""Loading. The official layout is rebuilt from links to the real libraries of the runtime in use."""

import re
from pathlib import Path

import pytest
from support import OFFICIAL, run_python

import mslite_train as mt
from mslite_train.capi.runtime import runtime

INFO = "import mslite_train as mt; print(*vars(mt.runtime_info()).values())"
LITE, TRAIN = "libmindspore-lite.so", "libmindspore-lite-train.so"


def a_library_without_the_c_api():
    return next(
        Path(line.split()[-1]) for line in Path("/proc/self/maps").read_text().splitlines() if "libm.so" in line
    )


@pytest.fixture
def release(tmp_path):
    library, folder = mt.runtime_info().library, tmp_path / "rélease" / "runtime" / "lib"
    folder.mkdir(parents=True)
    for path in library.parent.glob("*.so*"):
        (folder / path.name).symlink_to(path)
    if OFFICIAL:
        (folder.parent / "third_party").symlink_to(library.parent.parent / "third_party")
    else:
        (folder / LITE).symlink_to(library)
        (folder / TRAIN).symlink_to(library)
    return folder


def test_runtime_info():
    info = mt.runtime_info()
    assert info.kind == ("official" if OFFICIAL else "bundled")
    assert re.fullmatch(r"2\.\d+\.\d+", info.version)
    assert info.library.is_file()


def test_all_71_functions_are_declared_and_present():
    lib = runtime().lib
    names = [name for name in dir(lib) if name.startswith("MS") and not name.startswith("MSBridge")]
    assert len(names) == 71
    assert all(callable(getattr(lib, name)) for name in names)


@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_home_may_name_the_release_or_a_folder_in_it(release, levels_up):
    done = run_python(INFO, MSLITE_HOME=[release, *release.parents][levels_up])
    assert done.stdout.startswith("official "), done.stderr
    assert done.stdout.strip().endswith(str(release / LITE))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: folder.rename(folder.with_name("other")), "not a folder"),
        (lambda folder: (folder / LITE).unlink(), f"no {LITE}: looked in"),
        (lambda folder: (folder / TRAIN).unlink(), "no train library"),
        (lambda folder: (folder / LITE).unlink() or (folder / LITE).write_text("text"), "could not be loaded"),
        (
            lambda folder: (folder / LITE).unlink() or (folder / LITE).symlink_to(a_library_without_the_c_api()),
            "MSRunStep",
        ),
    ],
)
def test_a_wrong_home_is_an_error_and_no_fallback(release, damage, message):
    damage(release)
    done = run_python(INFO, MSLITE_HOME=release)
    last = done.stderr.splitlines()[-1]
    assert all(part in last for part in ("LoadError", message, str(release), "unset it")), last


def test_a_run_is_silent_and_keeps_tiny_numbers():
    done = run_python("""
        import mslite_train as mt
        from support import batch, open_model
        with open_model("lenet_adam", threads=2) as model:
            x, y = batch(model.inputs, 0)
            model.step(x, y)
            mt.Model(model.export_bytes(quantize=True)).predict(x)
        assert float("5e-324") * float("1") > 0
    """)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_reading_graphs_loads_no_runtime():
    done = run_python("""
        from mslite_train.formats import msfile
        from support import model_path
        msfile.load(model_path("mlp_sgd"))
        assert "mindspore" not in open("/proc/self/maps").read()
    """)
    assert done.returncode == 0, done.stderr


def test_without_extensions_training_calls_only_the_functions_of_the_c_api():
    code = """
        import mslite_train.capi.runtime as loader
        from support import batch, open_model

        class OnlyTheCApi:
            def __init__(self, library):
                self.library = library

            def __getattr__(self, name):
                is_of_the_probe = name in ("MSBridgeMissingInstructions", "MSBridgePreload")
                assert not name.startswith("MSBridge") or is_of_the_probe, name
                return getattr(self.library, name)

        open_library = loader._open_library
        loader._open_library = lambda path, advice: (
            open_library(path, advice) if "glog" in path.name else OnlyTheCApi(open_library(path, advice))
        )
        model = open_model("mlp_sgd", seed=0)
        model.set_virtual_batch(2)
        model.fit(*batch(model.inputs, 0), epochs=2, verbose=False)
        print(len(model.export_bytes(optimize=False)) > 0)
    """
    done = run_python(code, MSLITE_EXTENSIONS=0)
    assert done.stdout == "True\n", done.stderr
