"""`Checkpoint`: a training run that survives being killed."""

import contextlib
import itertools
import json
import os
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from typing import Any

import keras
import numpy as np

from martlet.embeddings import internals, workers
from martlet.embeddings.state.atomic import atomic_file
from martlet.embeddings.state.frames import DamagedError
from martlet.embeddings.state.loading import STATE_SUFFIX, checkpoints_in, open_state
from martlet.embeddings.state.model_state import ModelState, SavedState, all_or_nothing, assign_all
from martlet.embeddings.state.shards import shard_paths
from martlet.models.training.distributed import spread_logs
from martlet.models.training.loops import ResumingCallback

# What EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember.
_CALLBACK_STATE = ("wait", "best", "best_epoch", "stopped_epoch", "cooldown_counter")
_LOWER_IS_BETTER = ("loss", "error", "mse", "mae", "crossentropy", "bias")

# One for the process, so that a run which starts again waits for what the one before was writing.
_writer = ThreadPoolExecutor(1, thread_name_prefix="martlet-checkpoint")


class Checkpoint(ResumingCallback):
    """Keeps the latest state of `fit` in a folder, and resumes from it if that run did not finish.

    A resumed run ends bit-equal to one that was never stopped. After a finished run, `fit` starts
    from the live model. `Model.load` opens the folder (its latest state), or its `best.martlet`.

    Args:
        every_epochs, every_steps: How often to write. Either may be None.
        monitor: A key of the logs, such as "val_auc". The best epoch by it is kept too.
        keep: How many of the latest checkpoints stay.
        background: Write in a thread, while training goes on.
        mode: "min" or "max". By default losses and errors should fall, and all else rise.
        end_on: "last" or "best": which state the model has when `fit` returns.
        resume: With False, an unfinished run in the folder is given up.
    """

    def __init__(
        self,
        directory: str | os.PathLike,
        every_epochs: int | None = 1,
        every_steps: int | None = None,
        monitor: str | None = None,
        keep: int = 2,
        background: bool = True,
        mode: str = "auto",
        end_on: str = "last",
        resume: bool = True,
    ):
        super().__init__()
        for name, value in (("every_epochs", every_epochs), ("every_steps", every_steps), ("keep", keep)):
            if (value is not None or name == "keep") and not (
                isinstance(value, Integral) and int(value) >= 1
            ):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
        if mode not in ("auto", "min", "max") or end_on not in ("last", "best"):
            raise ValueError(
                f"mode is 'auto', 'min' or 'max', and end_on 'last' or 'best', not {mode!r}, {end_on!r}."
            )
        if monitor is None and (end_on == "best" or mode != "auto"):
            raise ValueError("`end_on='best'` and `mode` need a `monitor`.")
        self.directory = Path(directory).expanduser().absolute()
        self.every_epochs, self.every_steps, self.keep = every_epochs, every_steps, keep
        self.monitor, self.background, self.end_on, self.resume = monitor, background, end_on, resume
        falls = mode == "min" or (mode == "auto" and (monitor or "").endswith(_LOWER_IS_BETTER))
        self._sign = -1 if falls else 1
        self.best_path, self._finished_path = (
            self.directory / f"best{STATE_SUFFIX}",
            self.directory / "finished",
        )

    def steps_until_due(self) -> int | None:
        return self.every_steps and self.every_steps - self._steps % self.every_steps

    def on_train_begin(self, logs: Any = None) -> None:
        if not hasattr(self, "run"):
            raise TypeError("mm.Checkpoint works with an mm.Model. Others can use Keras's BackupAndRestore.")
        _writer.submit(int).result()
        self.directory.mkdir(parents=True, exist_ok=True)
        self.best_value: float | None = None
        self._best: ModelState | None = None
        self._writing: Future | None = None
        self._written: tuple[int, int] | None = None
        self._steps, self._config = 0, internals.config_json(self.model)
        finished = self._finished_path.read_text() if self._finished_path.exists() else ""
        found, finished = workers.from_first((checkpoints_in(self.directory), finished))
        self._number = int(found[-1].stem.rpartition("-")[2]) if found else 0
        unfinished = [path for path in found if path.name > finished]
        if unfinished and not self.resume:
            self._mark_finished()
        elif unfinished:
            self._resume_from(unfinished)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._done = epoch, self.model.position.done

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps, self._done = self._steps + batch + 1 - self._done, batch + 1
        if self._writing and self._writing.done():
            self._finish_writing()
        if self.every_steps and self._steps % self.every_steps == 0:
            self._write(self._epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch + 1
        if self.monitor in logs:
            value = float(logs[self.monitor])
            if not np.isnan(value) and (
                self.best_value is None or self._sign * (value - self.best_value) > 0
            ):
                self.best_value, self._best = value, ModelState(self.model, {"config": self._config})
        elif self.monitor and (
            not self.monitor.startswith("val_") or "val_loss" in logs or not self.run.validates
        ):
            raise ValueError(f"monitor: there is no {self.monitor!r} among the logs {list(logs)}.")
        if self.every_epochs and self._epoch % self.every_epochs == 0:
            self._write(self._epoch)

    def on_train_end(self, logs: Any = None) -> None:
        self._finish_writing()
        rolled_back = any(getattr(callback, "best_weights", None) for callback in self._others())
        if self._steps and (rolled_back or self._written != (self._steps, self._epoch)):
            self._write(self._epoch)
            self._finish_writing()
        if self._steps and self.monitor and self.best_value is None:
            message = f"No epoch logged {self.monitor!r}, so this run has written no {self.best_path.name}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        if self.end_on == "best" and self.best_value is not None:
            with all_or_nothing(self.model, self.best_path), open_state(self.best_path) as state:
                state.restore(self.model)
        self._mark_finished()

    def _mark_finished(self) -> None:
        def mark() -> None:
            for latest in [] if workers.rank() else checkpoints_in(self.directory)[-1:]:
                with atomic_file(self._finished_path) as draft:
                    draft.write_text(latest.name)

        workers.together(mark)

    def _write(self, epoch: int) -> None:
        self._finish_writing()
        others = self._others()
        held = [getattr(callback, "best_weights", None) or [] for callback in others]
        log_state = [*workers.combine(self.model.log_variables), *(v.numpy() for v in self.run.variables)]
        notes = {
            "config": self._config,
            "identity": self._identity(),
            "epoch": epoch,
            "steps": self._steps,
            "stopped": self.model.stop_training,
            "best_value": self.best_value,
            "history": [self.run.history.epoch, self.run.history.history],
            "logged_epochs": getattr(self.run.history, "logged_epochs", {}),
            "callbacks": [{n: getattr(c, n) for n in _CALLBACK_STATE if hasattr(c, n)} for c in others],
            "attached": [len(log_state), *map(len, held)],
        }
        notes = json.loads(json.dumps(notes, default=lambda value: np.asarray(value).tolist()))
        self._number += 1
        files = [(self.best_path, self._best)] if self._best else []
        latest = self.directory / f"checkpoint-{self._number:08d}{STATE_SUFFIX}"
        files.append((latest, ModelState(self.model, notes, [*log_state, *itertools.chain(*held)])))
        self._best, self._written = None, (self._steps, epoch)
        self._writing = _writer.submit(self._write_files, files, workers.size() == 1)
        if not self.background:
            self._finish_writing()

    def _write_files(self, files: list[tuple[Path, ModelState]], alone: bool) -> None:
        for path, state in files:
            try:
                with workers.alone() if alone else contextlib.nullcontext():
                    state.write(path, channel="checkpoint")
            except OSError as error:
                raise OSError(
                    error.errno, f"Cannot write a checkpoint: {error.strerror}", str(path)
                ) from error
        for old in checkpoints_in(self.directory)[: -self.keep] if alone or not workers.rank() else ():
            for file in (old, *shard_paths(old)):
                file.unlink()

    def _finish_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _others(self) -> list[keras.callbacks.Callback]:
        return [callback for callback in self.run.callbacks if hasattr(callback, "best")]

    def _identity(self) -> list[Any]:
        """What must be the same for a run to resume. A best value means nothing under another monitor."""
        monitors = [getattr(callback, "monitor", None) for callback in (self, *self._others())]
        return json.loads(json.dumps([*self.run.identity, *monitors, self._sign], default=int))

    def _resume_from(self, paths: list[Path]) -> None:
        *earlier, latest = paths
        try:
            with all_or_nothing(self.model, latest), open_state(latest) as state:
                self._restore(state)
        except ValueError as error:
            if not earlier or not isinstance(error.__cause__, DamagedError):
                raise
            warnings.warn(f"{error} Resuming from the checkpoint before it.", RuntimeWarning, stacklevel=2)
            self._resume_from(earlier)

    def _restore(self, state: SavedState) -> None:
        notes, run, others = state.notes, self.run, self._others()
        if notes["identity"] != self._identity():
            raise ValueError(
                "it is from an unfinished fit with other data, batch size, sample weights or callbacks. To "
                "give that run up, pass resume=False; `model.load_weights(directory)` first keeps what it "
                "had learnt"
            )
        state.restore(self.model)
        attachments = iter(state.attachments)
        log_state, *held = (list(itertools.islice(attachments, count)) for count in notes["attached"])
        assign_all([*self.model.log_variables, *run.variables], log_state)
        spread_logs(self.model.log_variables)
        for callback, attributes, weights in zip(others, notes["callbacks"], held, strict=True):
            vars(callback).update(attributes | ({"best_weights": weights} if weights else {}))
        run.history.epoch, run.history.history = notes["history"]
        run.history.logged_epochs = notes["logged_epochs"]
        run.epoch, run.logs_restored = notes["epoch"], self.model.position.done > 0
        self._steps, self._epoch, self.best_value = notes["steps"], notes["epoch"], notes["best_value"]
        self._written = self._steps, self._epoch
        self.model.stop_training = notes["stopped"]
