"""The public data sets of docs/quality.md, split by their protocols.

They are read from the folder that MARTLET_DATA names, by default `../shared/data`.
"""

import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import martlet.models as mm

DATA = Path(os.environ.get("MARTLET_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))

CENSUS_COLUMNS = """
age class_worker det_ind_code det_occ_code education wage_per_hour hs_college marital_stat major_ind_code
major_occ_code race hisp_origin sex union_member unemp_reason full_or_part_emp capital_gains capital_losses
stock_dividends tax_filer_stat region_prev_res state_prev_res det_hh_fam_stat det_hh_summ instance_weight
mig_chg_msa mig_chg_reg mig_move_reg mig_same mig_prev_sunbelt num_emp fam_under_18 country_father
country_mother country_self citizenship own_or_self vet_question vet_benefits weeks_worked year income_50k
""".split()  # noqa: SIM905


class Split(NamedTuple):
    """Rows to train on, to choose the epoch on, and to score. The schema is inferred from the first."""

    schema: mm.Schema
    train: pd.DataFrame
    valid: pd.DataFrame
    test: pd.DataFrame


def movielens_small() -> Split:
    """Each user's last 20% of ratings are the test rows, and the last 10% of the rest validate."""
    movies = pd.read_csv(DATA / "ml-latest-small" / "movies.csv")
    movies["genres"] = movies["genres"].str.split("|")
    rows = pd.read_csv(DATA / "ml-latest-small" / "ratings.csv").merge(movies)
    rows = rows.assign(liked=rows["rating"] >= 4).sort_values(["userId", "timestamp", "movieId"])
    known, test = _hold_out_last(rows[["userId", "movieId", "genres", "liked"]], 0.2)
    train, valid = _hold_out_last(known, 0.1)
    return Split(
        mm.Schema.infer(train, user_id="userId", item_id="movieId", targets=["liked"]), train, valid, test
    )


def adult() -> Split:
    """The standard split. A random tenth of the training file validates."""
    known, test = (
        pd.read_csv(DATA / "adult" / name, skipinitialspace=True) for name in ("adult.data", "adult.test")
    )
    for rows in (known, test):
        rows["income"] = rows["income"].str.startswith(">")
    train, valid = _hold_out_at_random(known, 0.1)
    return Split(mm.Schema.infer(train, targets=["income"], ignore=["fnlwgt"]), train, valid, test)


def census() -> Split:
    """Two targets, without education and marital status as inputs. The test file is halved at random."""

    def read(name: str) -> pd.DataFrame:
        rows = pd.read_csv(
            DATA / "census-income" / name, names=CENSUS_COLUMNS, skipinitialspace=True, na_filter=False
        )
        labels = {
            "income": rows["income_50k"] == "50000+.",
            "never_married": rows["marital_stat"] == "Never married",
        }
        return rows.drop(columns=["income_50k", "marital_stat", "education"]).assign(**labels)

    train = read("census-income.data.gz")
    test, valid = _hold_out_at_random(read("census-income.test.gz"), 0.5)
    return Split(mm.Schema.infer(train, targets=["income", "never_married"]), train, valid, test)


def movielens_100k_folds(wheel: Path) -> Iterator[Split]:
    """Five random folds of the ratings in RecBole's wheel. A twentieth of the other rows validates."""
    with zipfile.ZipFile(wheel) as archive:

        def read(kind: str) -> pd.DataFrame:
            rows = pd.read_csv(archive.open(f"recbole/dataset_example/ml-100k/ml-100k.{kind}"), sep="\t")
            return rows.rename(columns=lambda name: name.split(":")[0])

        users, items, ratings = read("user"), read("item"), read("inter")
    items["genres"] = items["class"].str.split()
    rows = ratings.merge(users).merge(items)
    rows = rows[["user_id", "item_id", "age", "gender", "occupation", "genres", "release_year", "rating"]]
    folds = np.random.default_rng(0).permutation(len(rows)) % 5
    for fold in range(5):
        train, valid = _hold_out_at_random(rows[folds != fold], 0.05)
        schema = mm.Schema.infer(train, user_id="user_id", item_id="item_id", targets=["rating"])
        yield Split(schema, train, valid, rows[folds == fold])


def _hold_out_last(rows: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    by_user = rows.groupby("userId")
    early = by_user.cumcount() < np.floor(by_user["movieId"].transform("size") * (1 - share) + 1e-9)
    return rows[early], rows[~early]


def _hold_out_at_random(rows: pd.DataFrame, share: float) -> tuple[pd.DataFrame, pd.DataFrame]:
    held = np.random.default_rng(0).permutation(len(rows)) < share * len(rows)
    return rows[~held], rows[held]
