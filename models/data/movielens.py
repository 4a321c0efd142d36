"""The MovieLens ratings, by GroupLens (Harper and Konstan, 2015). Their terms are in each folder's README."""

import os
import re
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.dataset import Dataset
from martlet.models.schema import Schema

URL = "https://files.grouplens.org/datasets/movielens/"
_VARIANTS = {
    "ml-latest-small": "ratings.csv",
    "ml-100k": "u.data",
    "ml-1m": "ratings.dat",
    "ml-25m": "ratings.csv",
}
_RATINGS = ["userId", "movieId", "rating", "timestamp"]
_USERS = ["gender", "age", "occupation", "zipcode"]


def get_movielens(
    path: str | os.PathLike | None = None, variant: str | None = None
) -> tuple[Dataset, Dataset]:
    """Return MovieLens as `(train, valid)`, where `valid` is the last 20% of each user's ratings.

    The schema has `userId`, `movieId`, the list `genres`, the users' details where there are any, and the
    binary target `rating_binary` (four stars or more). The rows also hold `rating`, `timestamp` and `title`.

    Args:
        path: A folder with the unpacked files, or one to download them to. By default, the user's cache.
        variant: `"ml-latest-small"`, `"ml-100k"`, `"ml-1m"` or `"ml-25m"`. By default, whichever is at
            `path`, or else `"ml-1m"`. A download is checked against the checksum that GroupLens publishes.
    """
    if variant is not None and variant not in _VARIANTS:
        raise ValueError(f"variant must be one of {list(_VARIANTS)}, not {variant!r}.")
    folder = _find(None if path is None else Path(path).expanduser(), variant)
    ratings, movies, users = _read(folder)
    ratings = ratings.sort_by([(name, "ascending") for name in ("userId", "timestamp", "movieId")])
    columns = dict(zip(ratings.column_names, ratings.columns, strict=True))
    for key, details in (("movieId", movies), ("userId", users)):
        if details is not None:
            rows = pc.index_in(ratings[key], details[key].combine_chunks())
            columns |= {name: details[name].take(rows) for name in details.column_names if name != key}
    columns["rating_binary"] = pc.greater_equal(ratings["rating"], 4).cast(pa.int64())

    train, valid = Dataset(pa.table(columns)).split(0.2, by="userId", order="timestamp")
    details = [] if users is None else _USERS
    train.schema = Schema.infer(
        train,
        user_id="userId",
        item_id="movieId",
        targets=["rating_binary"],
        user=details,
        item=["genres"],
        categorical=[name for name in details if name != "age"],
        ignore=["rating", "timestamp", "title"],
    )
    valid.schema = train.schema.copy()
    return train, valid


def _find(path: Path | None, variant: str | None) -> Path:
    if path is not None:
        present = [name for name, file in _VARIANTS.items() if (path / file).is_file()]
        if present and variant in (None, *present):
            return path
        if present:
            raise ValueError(f"variant={variant!r}, but {path} holds {' or '.join(present)}.")
        for name in [variant] if variant else _VARIANTS:
            if (path / name / _VARIANTS[name]).is_file():
                return path / name
    return _download(path, variant or "ml-1m")


def _download(path: Path | None, variant: str) -> Path:
    import pooch

    cache, archive = path or Path(pooch.os_cache("martlet")), f"{variant}.zip"
    checksum_file = cache / f"{archive}.md5"
    try:
        if not checksum_file.is_file():
            cache.mkdir(parents=True, exist_ok=True)
            pooch.HTTPDownloader(timeout=30)(URL + checksum_file.name, str(checksum_file), None)
        if not (checksum := re.search(r"\b[0-9a-f]{32}\b", checksum_file.read_text(errors="replace"))):
            raise ValueError(f"{URL}{checksum_file.name} holds no checksum")
        unzip = pooch.Unzip(members=[variant], extract_dir=".")
        pooch.retrieve(URL + archive, f"md5:{checksum[0]}", archive, cache, processor=unzip)
    except (OSError, ValueError) as error:
        checksum_file.unlink(missing_ok=True)
        raise OSError(
            f"MovieLens is not in {cache}, and downloading it failed: {error} "
            f"Unpack {URL}{archive} yourself, and pass its folder as path."
        ) from error
    return cache / variant


def _read(folder: Path) -> tuple[pa.Table, pa.Table, pa.Table | None]:
    """Return the ratings, the movies and, if there are any, the users."""

    def read(name: str, sep: str, names: list[str], **options: object) -> pa.Table:
        text = dict.fromkeys({"title", "zipcode"} & set(names), str)
        return Dataset(folder / name, sep=sep, names=names, dtypes=text, **options).to_arrow()  # type: ignore[arg-type]

    if (folder / "ratings.csv").is_file():
        movies = Dataset(folder / "movies.csv", lists={"genres": "|"}, dtypes={"title": str}).to_arrow()
        return Dataset(folder / "ratings.csv").to_arrow(_RATINGS), movies, None
    old = {"encoding": "latin-1", "quote": ""}
    if (folder / "ratings.dat").is_file():
        movies = read("movies.dat", "::", ["movieId", "title", "genres"], lists={"genres": "|"}, **old)
        return read("ratings.dat", "::", _RATINGS), movies, read("users.dat", "::", ["userId", *_USERS])

    # ml-100k has a column of zeros and ones for each genre.
    genres = read("u.genre", "|", ["genre", "position"])["genre"].to_pylist()
    names = ["movieId", "title", "released", "video", "url", *genres]
    flags = pd.read_csv(folder / "u.item", sep="|", names=names, encoding="latin-1", quoting=3)
    lists = [
        [genre for genre, flag in zip(genres, row, strict=True) if flag] for row in flags[genres].to_numpy()
    ]
    movies = pa.table({"movieId": flags["movieId"], "title": flags["title"], "genres": lists})
    users = read("u.user", "|", ["userId", "age", "gender", "occupation", "zipcode"])
    return read("u.data", "\t", _RATINGS), movies, users
