"""Made-up ratings in MovieLens's layout, so that the notebooks run with nothing to download.

People like two genres each, some films are better than others, series are watched in order, and new
people keep arriving.
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

GENRES = ["Action", "Comedy", "Crime", "Drama", "Fantasy", "Horror", "Romance", "Western"]
ADJECTIVES = ["Silent", "Last", "Crimson", "Hidden", "Frozen", "Golden", "Broken", "Distant", "Wild", "Lost"]
NOUNS = ["Harbour", "Orchard", "Signal", "Winter", "Lantern", "Frontier", "Promise", "Island"]
PARTS = ["", " II", " III"]
DAY = 86_400


def made_up_movielens(users: int = 500, ratings_each: int = 40) -> Path:
    """Write `ratings.csv` and `movies.csv` to a new temporary folder, and return it."""
    rng = np.random.default_rng(0)
    series = [f"The {adjective} {noun}" for adjective, noun in itertools.product(ADJECTIVES, NOUNS)]
    titles = [name + part for name in series for part in PARTS]
    genres = np.repeat([rng.choice(len(GENRES), 2, replace=False) for _ in series], len(PARTS), axis=0)
    quality = rng.normal(0, 0.6, len(titles))
    fame = np.exp(np.repeat(rng.normal(0, 0.5, len(series)), len(PARTS)) + quality / 2)

    people = []
    for user in range(1, users + 1):
        suits = np.isin(genres[:, 0], rng.choice(len(GENRES), 2, replace=False))
        films = _watch(fame * np.where(suits, 6, 1), ratings_each, rng)
        stars = rng.normal(2.9, 0.5) + quality[films] + 1.2 * suits[films] + rng.normal(0, 0.5, len(films))
        days = rng.uniform(0, 300) + np.sort(rng.uniform(0, 150, len(films)))
        columns = {"userId": user, "movieId": films + 1, "rating": (np.round(2 * stars) / 2).clip(0.5, 5)}
        people.append(pd.DataFrame(columns | {"timestamp": 1_600_000_000 + (days * DAY).astype(int)}))

    folder = Path(tempfile.mkdtemp(prefix="made-up-movielens-"))
    pd.concat(people).to_csv(folder / "ratings.csv", index=False)
    names = ["|".join(GENRES[genre] for genre in pair) for pair in genres]
    movies = pd.DataFrame({"movieId": range(1, len(titles) + 1), "title": titles, "genres": names})
    movies.to_csv(folder / "movies.csv", index=False)
    return folder


def _watch(appeal: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return distinct films, drawn by their appeal, where one part of a series often leads to the next."""
    watched: dict[int, None] = {}
    for film in rng.choice(len(appeal), count, replace=False, p=appeal / appeal.sum()):
        watched[film] = None
        while (film := film + 1) % len(PARTS) and rng.random() < 0.8:
            watched[film] = None
    return np.array(list(watched)[:count])
