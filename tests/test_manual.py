"""The pages that need neither PyTorch, Keras nor Flower. tests/reference and tests/with_keras follow the others."""

import csv
import re
import runpy
from pathlib import Path

import pytest
from guides import ROOT, follow

import mslite_train as mt
from mslite_train.capi.runtime import runtime


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/fine-tuning.md", "docs/exporting.md", "docs/training.md"])
def test_the_last_model_has_learned(page):
    names = follow(page)
    assert (names["model"].predict(names["x"]).argmax(1) == names["y"]).mean() > 0.7


@pytest.mark.filterwarnings("ignore:The model is quantized")
def test_a_deployed_model_gets_better_and_goes_back():
    names = follow("docs/deployed-models.md")
    assert names["before"]["accuracy"] + 0.2 < names["after"]["accuracy"] > 0.85
    answers = [names["answer"](image) for image in names["x_test"]]
    assert (answers == names["y_test"]).mean() == pytest.approx(names["after"]["accuracy"], abs=0.01)
    assert mt.Model("parity.tflite").evaluate(names["x_test"], names["y_test"] % 2)["accuracy"] > 0.8


def test_a_new_class_is_learned_from_day_to_day():
    names = follow("docs/day-to-day.md")
    assert names["new_accuracy"] >= 0.8
    assert names["old_accuracy"] >= names["before"] - 0.03
    assert names["history"].kept_start
    assert mt.TrainModel("trained.ms").class_names[8:] == ["bag", "ankle_boot"]


def test_a_pump_is_classified_and_watched():
    names = follow("docs/sensor-logs.md")
    for path, column, healthy in ("states.csv", "prediction", "running"), ("verdicts.csv", "verdict", "normal"):
        rows = [*csv.DictReader(Path(path).read_text().splitlines())]
        assert sum((row[column] == healthy) == (float(row["time"]) < 16) for row in rows) > 0.95 * len(rows)
    assert Path("first.txt").read_text() + Path("last.txt").read_text() == "normal\nanomaly\n"
    assert names["is_anomaly"][:90].mean() < 0.05 < 0.95 < names["is_anomaly"][-90:].mean()


def test_the_command_line():
    follow("docs/command-line.md")
    rows = [*csv.DictReader(Path("answers.csv").read_text().splitlines())]
    assert sum(row["digit"] == row["prediction"] for row in rows) > 0.85 * len(rows) > 0


def test_photos():
    names = follow("docs/photos.md", {"fit auto photos": "fit auto photos --epochs 40"})
    paths = sorted(Path("photos").glob("*/*.png"))
    assert sum(names["classify"](path) == path.parent.name for path in paths) > 0.95 * len(paths) > 0


def test_the_c_api_has_every_function():
    assert follow("docs/reference/capi.md")["native"].closed
    declared = {name for name in dir(runtime().lib) if name.startswith("MS")}
    assert declared == set(re.findall(r"`(MS\w+)`", (ROOT / "docs/reference/capi.md").read_text()))


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    assert {path: path.read_text() for path in pages} == pages, "Run python docs/generate.py"
    assert set(mt.__all__) <= set(re.findall(r"\w+", (ROOT / "docs/reference/api.md").read_text()))


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
