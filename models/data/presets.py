"""Schemas in the shape of well-known datasets, under the names that Merlin gives them.

The numbers of distinct ids are small, so that a few thousand rows are enough to learn from.
"""

from statistics import NormalDist

from martlet.models.schema import ColumnSchema, Schema, Tags
from martlet.models.schema import create_categorical_column as _categorical

USER, ITEM, CONTEXT, SEQUENCE = Tags.USER, Tags.ITEM, Tags.CONTEXT, Tags.SEQUENCE


def _ids(*tags: Tags, **sizes: int) -> list[ColumnSchema]:
    return [_categorical(name, size, "int64", tags=tags) for name, size in sizes.items()]


def _numbers(*tags: Tags, **means_and_deviations: tuple[float, float]) -> list[ColumnSchema]:
    columns = []
    for name, (mean, std) in means_and_deviations.items():
        quantiles = [round(NormalDist(mean, std).inv_cdf(step / 32), 6) for step in range(1, 32)]
        properties = {"scaling": {"log": False, "mean": mean, "std": std}, "quantiles": quantiles}
        columns.append(ColumnSchema(name, [Tags.CONTINUOUS, *tags], properties))
    return columns


def _lists(columns: list[ColumnSchema], longest: int = 4) -> list[ColumnSchema]:
    return [column.with_shape((None, (1, longest))).with_tags(Tags.LIST) for column in columns]


def _binary(*names: str) -> list[ColumnSchema]:
    return [
        ColumnSchema(name, [Tags.TARGET, Tags.CLASSIFICATION, Tags.BINARY], dtype="int64") for name in names
    ]


def _regression(name: str, low: float, high: float) -> list[ColumnSchema]:
    return [ColumnSchema(name, [Tags.TARGET, Tags.REGRESSION], {"domain": {"min": low, "max": high}})]


def _pair(users: int = 200, items: int = 100, names: tuple[str, str] = ("user_id", "item_id")) -> list:
    return _ids(Tags.USER_ID, **{names[0]: users}) + _ids(Tags.ITEM_ID, **{names[1]: items})


def _shop(users: int, items: int) -> list[ColumnSchema]:
    return [
        *_pair(users, items),
        *_ids(USER, user_shops=50, user_profile=20, user_group=14, user_gender=2, user_age=7),
        *_ids(USER, user_consumption_1=3, user_consumption_2=3, user_is_occupied=2, user_geography=4),
        *_ids(USER, user_intentions=50, user_brands=50, user_categories=30),
        *_ids(ITEM, item_category=20, item_shop=50, item_brand=40, item_intention=30),
        *_binary("click", "conversion"),
    ]


def _movielens(*user_features: ColumnSchema) -> list[ColumnSchema]:
    return [
        *_pair(names=("userId", "movieId")),
        *_lists(_ids(ITEM, genres=18)),
        *user_features,
        *_binary("rating_binary"),
        *_regression("rating", 1, 5),
    ]


def _sessions(item_id: str, *more: ColumnSchema) -> list[ColumnSchema]:
    return [*_lists(_ids(Tags.ITEM_ID, SEQUENCE, **{item_id: 100}), longest=10), *more]


def _all_presets() -> dict[str, list[ColumnSchema]]:
    viewers = _ids(USER, gender=2, age=7, occupation=21)
    return {
        "e-commerce": _shop(200, 100),
        "e-commerce-large": _shop(20_000, 10_000),
        "aliccp": _shop(500, 250),
        "aliccp-raw": _shop(500, 250),
        "movielens-100k": _movielens(*viewers),
        "movielens-1m": _movielens(*viewers),
        "movielens-25m": _movielens(),
        "music-streaming": [
            *_pair(),
            *_ids(Tags.SESSION_ID, session_id=1000),
            *_ids(ITEM, item_category=20),
            *_numbers(ITEM, item_recency=(0.5, 0.2)),
            *_lists(_ids(ITEM, item_genres=20) + _ids(USER, user_genres=20)),
            *_ids(USER, country=20),
            *_numbers(USER, user_age=(35, 8)),
            *_numbers(CONTEXT, position=(50, 15)),
            *_binary("click", "like"),
            *_regression("play_percentage", 0, 1),
        ],
        "tenrec-video": [
            *_pair(),
            *_ids(ITEM, video_category=5),
            *_ids(USER, gender=3, age=8),
            *_binary("click", "follow", "like", "share"),
            *_regression("watching_times", 0, 5),
        ],
        "social": [
            *_pair(),
            *_ids(USER, user_categories=30, user_intentions=30, user_gender=2, user_age=7),
            *_ids(ITEM, item_category=20, item_intention=30),
            *_binary("click", "comment", "like", "hide"),
        ],
        "criteo": [
            *_numbers(**{f"I{index}": (0, 1) for index in range(1, 14)}),
            *_ids(**{f"C{index}": 3 + index**3 // 10 for index in range(1, 27)}),
            *_binary("label"),
        ],
        "testing": [
            *_pair(),
            *_ids(USER, user_country=20),
            *_numbers(USER, user_age=(35, 8)),
            *_lists(_ids(ITEM, categories=30)),
            *_numbers(ITEM, item_age_days_norm=(0, 1)),
            *_numbers(CONTEXT, event_hour_sin=(0, 0.4), event_hour_cos=(0, 0.4)),
        ],
        "sequence-testing": _sessions(
            "item_id_seq",
            *_lists(_ids(ITEM, SEQUENCE, categories=30), longest=10),
            *_lists(_numbers(ITEM, SEQUENCE, item_age_days_norm=(0, 1)), longest=10),
            *_lists(_numbers(SEQUENCE, event_hour_sin=(0, 0.4), event_hour_cos=(0, 0.4)), longest=10),
            *_ids(Tags.USER_ID, test_user_id=90),
            *_ids(USER, user_country=20),
            *_numbers(USER, user_age=(35, 8)),
        ),
        "booking.com": _sessions(
            "city_id",
            *_lists(_ids(ITEM, SEQUENCE, hotel_country=20), longest=10),
            *_ids(USER, booker_country=5),
        ),
        "transactions": [*_pair(names=("customer_id", "article_id")), *_numbers(ITEM, price=(30, 8))],
    }


def preset_names() -> list[str]:
    """Return the names that `preset` knows."""
    return sorted(_all_presets())


def preset(name: str) -> Schema | None:
    """Return the schema of that name, if there is one."""
    columns = _all_presets().get(name)
    return None if columns is None else Schema(columns)
