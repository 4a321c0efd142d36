"""`plot_history` draws each value at its own epoch."""

import io
import sys

import keras
import matplotlib.pyplot as plt
import pytest

import martlet.models as mm

LOGS = {
    "auc": [0.6, 0.7],
    "loss": [2, 1],
    "val_loss": [3, 4],
    "loss_batch": [1, 1],
    "regularization_loss": [0, 0],
}


@pytest.fixture(autouse=True)
def no_window():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def drawn(figure):
    figure.savefig(io.BytesIO(), format="raw", dpi=72)
    lines = {
        (a.get_title(), line.get_label()): line.get_xydata().tolist() for a in figure.axes for line in a.lines
    }
    assert {text.get_text() for text in figure.legends[0].get_texts()} == {label for _, label in lines}
    return lines


def test_a_figure_waits_for_show_unless_a_notebook_has_displayed_it():
    figure = mm.plot_history(LOGS)
    assert plt.fignum_exists(figure.number)
    assert figure._repr_mimebundle_(include=None, exclude=None) is None
    assert not plt.fignum_exists(figure.number)


def test_validation_shares_the_panel_of_its_metric():
    assert drawn(mm.plot_history(LOGS)) == {
        ("loss", "training"): [[1, 2], [2, 1]],
        ("loss", "validation"): [[1, 3], [2, 4]],
        ("auc", "training"): [[1, 0.6], [2, 0.7]],
    }


def test_runs_are_compared_under_any_names():
    figure = mm.plot_history({"_a": {"$^$": [1]}, "$^$": {"$^$": [2, 3], "loss": [0, 0]}}, "$^$")
    assert drawn(figure) == {("$^$", "_a training"): [[1, 1]], ("$^$", "$^$ training"): [[1, 2], [2, 3]]}


def test_occasional_validation_stands_at_its_epochs_in_a_resumed_run(tmp_path):
    data = mm.generate_data("movielens-25m", 64)
    model = mm.Model(mm.InputBlock(data.schema[["userId"]]), mm.BinaryOutput("rating_binary"))
    model.compile("sgd", metrics=[])

    def fit(*callbacks):
        options = {"validation_data": data, "validation_freq": [2, 5], "epochs": 6, "initial_epoch": 1}
        return model.fit(data, callbacks=[mm.Checkpoint(tmp_path), *callbacks], verbose=0, **options)

    with pytest.raises(ZeroDivisionError):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: 1 / (epoch - 3)))
    history = fit()
    lines = drawn(mm.plot_history(history))
    assert [x for x, _ in lines["loss", "training"]] == [2, 3, 4, 5, 6]
    first, second = history.history["val_loss"]
    assert lines["loss", "validation"] == [[2, first], [5, second]]
    with pytest.raises(ValueError, match="'val_loss' has 2 values for 5 epochs"):
        mm.plot_history(history.history)


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(ValueError, match="no 'recall'"):
        mm.plot_history(LOGS, ["recall"])
    with pytest.raises(ValueError, match="nothing to draw"):
        mm.plot_history({})
    with pytest.raises(TypeError, match="not a list"):
        mm.plot_history([1, 2])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match='"plot" extra'):
        mm.plot_history(LOGS)
