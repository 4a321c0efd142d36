"""Training curves."""

import functools
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_VALIDATION = "val_"
_MOST_COLUMNS = 3


class _Curve(NamedTuple):
    run: str
    metric: str
    is_validation: bool
    epochs: Sequence[int]
    values: Sequence[float]


def plot_history(history: Any, metrics: str | Sequence[str] | None = None) -> "Figure":
    """Draw a panel for each metric, with training dashed and validation solid. It needs the `plot` extra.

    Args:
        history: What `fit` returned, or its `history` dict. To compare runs, a dict of those by name.
        metrics: The keys to draw, without `val_`. By default, all but `loss_batch` and a zero penalty.

    Returns:
        A matplotlib figure. A notebook shows it. In a script, call `pyplot.show()` or its `savefig`.

    >>> plot_history(model.fit(train, validation_data=valid, epochs=5), ["loss", "auc"])
    """
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError('plot_history needs matplotlib: install Martlet\'s "plot" extra.') from error

    runs = history if _is_several(history) else {"": history}
    curves = [curve for name, run in runs.items() for curve in _curves(str(name), run)]
    names = _choose(curves, metrics)
    columns = min(len(names), _MOST_COLUMNS)
    rows = math.ceil(len(names) / columns)
    figure = pyplot.figure(figsize=(4 * columns + 1.5, 3.2 * rows), layout="constrained")
    vars(figure)["_repr_mimebundle_"] = functools.partial(_show_once, figure)
    colours = {str(name): f"C{position}" for position, name in enumerate(runs)}
    legend = {}
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, position, xlabel="epoch")
        axes.set_title(textwrap.fill(name.replace("/", " / "), 40), parse_math=False, size=11)
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        for curve in (curve for curve in curves if curve.metric == name):
            label = f"{curve.run} {'validation' if curve.is_validation else 'training'}".strip()
            style = ".-" if curve.is_validation else ".--"
            colour = colours[curve.run] if len(runs) > 1 else f"C{int(curve.is_validation)}"
            (legend[label],) = axes.plot(curve.epochs, curve.values, style, color=colour, label=label)
    shown = figure.legend(legend.values(), legend.keys(), loc="outside right upper", fontsize="small")
    for text in shown.get_texts():
        text.set_parse_math(False)
    return figure


def _show_once(figure: "Figure", **options: Any) -> None:
    """IPython calls this as it shows a cell's value. It would show an open figure again at the cell's end."""
    from matplotlib import pyplot

    pyplot.close(figure)


def _is_several(history: Any) -> bool:
    return isinstance(history, Mapping) and any(
        isinstance(run, Mapping | keras.callbacks.History) for run in history.values()
    )


def _curves(run: str, history: Any) -> list[_Curve]:
    logs = history.history if isinstance(history, keras.callbacks.History) else history
    if not isinstance(logs, Mapping):
        raise TypeError(f"history must be what `fit` returned, not a {type(history).__name__}.")
    logs = {key: values for key, values in logs.items() if isinstance(values, Sequence) and values}
    longest = max(map(len, logs.values()), default=0)
    epochs = [epoch + 1 for epoch in getattr(history, "epoch", None) or range(longest)]
    return [
        _Curve(
            run,
            key.removeprefix(_VALIDATION),
            key.startswith(_VALIDATION),
            _epochs_of(key, len(values), epochs, getattr(history, "logged_epochs", {})),
            values,
        )
        for key, values in logs.items()
    ]


def _epochs_of(key: str, count: int, epochs: list[int], logged: Mapping[str, list[int]]) -> list[int]:
    """A key that some epochs lack, as under `validation_freq`, is placed by the record that `fit` kept."""
    if count == len(epochs):
        return epochs
    if len(logged.get(key, ())) == count:
        return [epoch + 1 for epoch in logged[key]]
    raise ValueError(
        f"{key!r} has {count} values for {len(epochs)} epochs, and the history does not say which. "
        "Pass the object that Martlet's `fit` returned, or a dict without that key."
    )


def _choose(curves: list[_Curve], metrics: str | Sequence[str] | None) -> list[str]:
    known = list(dict.fromkeys(curve.metric for curve in curves))
    if metrics is None:
        penalized = any(any(curve.values) for curve in curves if curve.metric == "regularization_loss")
        dull = {"loss_batch"} if penalized else {"loss_batch", "regularization_loss"}
        names = sorted((name for name in known if name not in dull), key=lambda name: name != "loss")
    else:
        listed = [metrics] if isinstance(metrics, str) else metrics
        names = list(dict.fromkeys(name.removeprefix(_VALIDATION) for name in listed))
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"metrics: the history has no {unknown[0]!r}, only {known}.")
    if not names:
        raise ValueError("There is nothing to draw: the history has no epochs, or `metrics` is empty.")
    return names
