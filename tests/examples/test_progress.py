"""Long work shows a bar that counts all of it, and short work prints nothing."""

import pickle

import numpy as np
import pandas as pd
import pytest
from tqdm import tqdm

import martlet.models as mm
from martlet.embeddings import progress
from martlet.models.schema import inference

ROWS = pd.DataFrame({"id": np.arange(5000)})


@pytest.fixture(scope="module")
def tower():
    made = mm.Encoder(mm.Schema.infer(ROWS, item_id="id"))
    made.tables["id"].assign(ROWS["id"], np.ones((len(ROWS), made.tables["id"].dim)))
    return made


JOBS = {
    "schema": ("Inferring the schema", lambda tower, folder: mm.Schema.infer(ROWS)),
    "catalogue": ("Encoding each id", lambda tower, folder: tower.encode(ROWS)),
    "keras": ("Saving", lambda tower, folder: tower.save(folder / "m.keras")),
    "martlet": ("Saving", lambda tower, folder: tower.save(folder / "m.martlet")),
    "export": ("Saving", lambda tower, folder: tower.export(folder / "m", include_optimizer=False)),
    "pickle": ("Saving", lambda tower, folder: pickle.dumps(tower)),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_long_job_shows_one_bar_to_the_end(job, tower, tmp_path, monkeypatch, capsys):
    def impatient(**options):
        return tqdm(**options | {"delay": 0, "mininterval": 0, "miniters": 1})

    for module in (progress, inference):
        monkeypatch.setattr(module, "tqdm", impatient)
    description, work = JOBS[job]
    work(tower, tmp_path)
    shown = capsys.readouterr().err
    assert shown.count(f"{description}:   0%") == 1 and f"{description}: 100%" in shown


def test_a_short_job_prints_nothing(tower, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 600)
    tower.encode(ROWS)
    tower.save(tmp_path / "m.keras")
    assert capsys.readouterr() == ("", "")
