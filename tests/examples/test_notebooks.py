"""Each notebook runs from top to bottom on the made-up ratings, quietly, and learns what it says."""

import io
import json
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.figure import Figure
from support.cells import run_cells
from support.launching import require_horovod

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def code_cells(path):
    return [cell for cell in json.loads(path.read_text())["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def run(monkeypatch, tmp_path, caplog):
    monkeypatch.delenv("MOVIELENS", raising=False)
    monkeypatch.chdir(ROOT / "notebooks")
    monkeypatch.syspath_prepend(ROOT / "notebooks")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    caplog.set_level("INFO", "tensorflow")  # as TensorFlow does in a notebook
    plt.switch_backend("agg")
    figures = []
    monkeypatch.setattr(plt, "show", lambda: figures.append(plt.gcf()) or plt.close())

    def run(number):
        path = NOTEBOOKS[number - 1]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            # Python hides these from users, unless their own cell is the cause.
            warnings.filterwarnings("ignore", category=DeprecationWarning, module="(?!martlet|__main__)")
            names, shown = run_cells(["".join(cell["source"]) for cell in code_cells(path)], path.name)
        assert [str(warning) for warning in caught] == []
        assert caplog.messages == []
        figures.extend(value for value in shown if isinstance(value, Figure))
        assert figures
        for figure in figures:
            figure.savefig(io.BytesIO(), format="raw", dpi=72)
        return SimpleNamespace(**names)

    yield run
    plt.close("all")


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_has_no_outputs_and_reads_the_setting_first(path):
    cells = code_cells(path)
    assert not any(cell["outputs"] or cell["execution_count"] for cell in cells)
    assert 'os.environ.get("MOVIELENS")' in "".join(cells[0]["source"])


def test_every_notebook_has_a_test_below():
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, 10))


def test_getting_started(run):
    made = run(1)
    assert made.scores["auc"] > 0.75
    assert set(made.model.tables["userId"].keys()) == set(made.ratings["userId"])
    assert len(np.unique(made.newcomer)) == 3
    for value, word in [
        (made.schema, "genres"),
        (made.train, "title"),
        (made.model, "movieId"),
        (made.model.tables["movieId"], "width"),
    ]:
        assert word in value._repr_html_().partition("<table")[2]


def test_comparing_rankers(run):
    made = run(2)
    assert len(made.auc) == 5
    assert min(made.auc.values()) > made.baseline + 0.03 > 0.6


def test_retrieval_and_ranking(run):
    made = run(3)
    assert made.recall["two towers"] > 1.5 * made.recall["most popular"] > 0
    assert made.recommendations.groupby("userId")["title"].nunique().tolist() == [5, 5, 5]
    assert made.recommendations.merge(made.known, on=["userId", "movieId"]).empty


def test_your_own_architecture(run):
    made = run(4)
    assert made.history.history["val_auc"][-1] > 0.75
    assert made.same_predictions and made.same_after_training
    assert made.reloaded.tables["userId"].step > made.history.params["steps"] * len(made.history.epoch)


def test_saving_and_serving(run):
    made = run(5)
    assert made.same_predictions
    assert made.other.tables["movieId"].to_df().equals(made.model.tables["movieId"].to_df())
    np.testing.assert_allclose(made.rows["served"], made.rows["in memory"], atol=1e-5)
    assert made.sizes["int8"] < made.sizes["export"] / 2
    assert made.scored["rating_binary/binary_output"].corr(made.scored["rating"]) > 0.4


def test_day_by_day(run):
    made = run(6)
    last = made.diary.iloc[-1]
    assert made.diary["auc"].min() > 0.65 and made.diary["share from new people"].max() > 0.1
    assert last["rows"] == made.diary["rows"].max() == made.room == last["inserted"] - last["evicted"]
    assert 3 < len(made.history.epoch) < 30
    assert made.trained_epochs == list(range(3, len(made.history.epoch) + 1))
    assert made.same_predictions


def test_multi_task(run):
    made = run(7)
    liked, favourite, error = made.results.to_numpy()
    assert liked.min() > 0.75 and favourite.min() > 0.65
    assert error.max() < 0.85 * made.rows["rating"].std()
    assert (made.tenths["chance"] - made.tenths["five stars"]).abs().max() < 0.15


def test_next_item(run):
    made = run(8)
    assert made.recall["SASRec"] > max(0.4, 3 * made.recall["most popular"])
    assert made.titles[made.next_ids[0, 0]] == made.titles[made.watched[-1]] + " II"


def test_several_workers(run):
    require_horovod()
    made = run(9)
    first, second = (report["history"]["val_auc"] for report in made.reports)
    assert first == second and made.auc == pytest.approx(first[-1], abs=1e-4) and made.auc > 0.75
    assert made.shares.sum(axis=1).to_dict() == {name: len(t) for name, t in made.model.tables.items()}
    assert made.shares.loc["userId"].min() > 200
