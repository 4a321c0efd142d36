import functools
import hashlib
import http.server
import itertools
import threading
import zipfile

import pytest
from sklearn.metrics import roc_auc_score
from support.rows import encoded, real_data

from martlet.models import Schema, Tags, generate_data, get_movielens
from martlet.models.data.presets import preset_names


@pytest.mark.parametrize("name", preset_names())
def test_presets_fit_their_schemas(name):
    data = generate_data(name, 200)
    rows = encoded(data, data.schema)
    assert list(rows) == data.schema.column_names and all(len(set(map(str, v))) > 1 for v in rows.values())
    assert (
        data.to_arrow() == generate_data(name, 200).to_arrow() != generate_data(name, 200, seed=1).to_arrow()
    )


def test_there_is_something_to_learn_across_seeds():
    train, test = (generate_data("movielens-25m", 10_000, seed=seed).compute() for seed in (0, 1))
    scores = sum(test[key].map(train.groupby(key).rating_binary.mean()) for key in ("userId", "movieId"))
    assert roc_auc_score(test.rating_binary, scores.fillna(1)) > 0.75
    seen = set(zip(train.userId, train.movieId, strict=True))
    shuffled = test.movieId.sample(frac=1, random_state=0)
    real, fake = (
        sum(pair in seen for pair in zip(test.userId, m, strict=True)) for m in (test.movieId, shuffled)
    )
    assert real > 1.5 * fake


def test_features_belong_to_their_ids():
    data = generate_data("music-streaming", 3000)
    inferred = Schema.infer(data, user_id="user_id", item_id="item_id")
    for tag in (Tags.USER, Tags.ITEM):
        assert inferred.select_by_tag(tag).column_names == data.schema.select_by_tag(tag).column_names


def test_sequences_keep_step_and_follow_a_chain():
    frame = generate_data("sequence-testing", 500, min_session_length=3, max_session_length=5).compute()
    lengths = frame.item_id_seq.map(len)
    assert set(lengths) == {3, 4, 5} and lengths.equals(frame.event_hour_sin.map(len))
    steps = [pair for items in frame.item_id_seq for pair in itertools.pairwise(items)]
    assert len(set(steps)) < 0.5 * len(steps)


def test_any_schema_can_be_generated():
    rows = {"user": ["a", "b", None], "shop_id": [1, None, 3], "new": [True] * 3, "vector": [[0.5, 1]] * 3}
    schema = Schema.infer({**rows, "price": [0.5, 9, None], "y": ["x", "y", "z"]}, targets="y")
    for source in (schema, real_data("merlin-core/schema.pbtxt")):
        train, valid = generate_data(source, 100, set_sizes=(0.75, 0.25))
        assert {len(values) for values in encoded(valid, train.schema).values()} == {25}
    with pytest.raises(ValueError, match="e-commerce"):
        generate_data("ecommerce", 10)


def test_movielens_follows_the_protocol():
    train, valid = get_movielens(real_data("ml-latest-small"))
    assert (train.num_rows, valid.num_rows) == (80_419, 20_417)
    assert train.schema.column_names == ["userId", "movieId", "genres", "rating_binary"]
    train, valid = train.compute(), valid.compute()
    assert (train.groupby("userId").timestamp.max() <= valid.groupby("userId").timestamp.min()).all()
    assert list(train[train.movieId == 1].genres.iloc[0][:2]) == ["Adventure", "Animation"]
    assert (valid.rating_binary == (valid.rating >= 4)).all()


RATINGS = [(user, movie, 6 - movie, 10 - movie) for user in (1, 2) for movie in (1, 2, 3)]
ARCHIVES = {
    "ml-1m": {
        "ratings.dat": "".join("::".join(map(str, row)) + "\n" for row in RATINGS),
        "movies.dat": '1::Café: "One"::Drama|War\n2::Two, The::War\n3::Three::Drama\n',
        "users.dat": "1::F::25::10::01234\n2::M::35::7::98107-2117\n",
    },
    "ml-100k": {
        "u.data": "".join("\t".join(map(str, row)) + "\n" for row in RATINGS),
        "u.genre": "Drama|0\nWar|1\n\n",
        "u.item": '1|Café: "One"|||x|1|1\n2|Two, The|||x|0|1\n3|Three|||x|1|0\n',
        "u.user": "1|25|F|artist|01234\n2|35|M|writer|T8H1N\n",
    },
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder served on loopback in GroupLens's place, with made-up archives."""
    folder = tmp_path / "site"
    folder.mkdir()
    for variant, files in ARCHIVES.items():
        with zipfile.ZipFile(folder / f"{variant}.zip", "w") as archive:
            for name, text in files.items():
                archive.writestr(f"{variant}/{name}", text.encode("latin-1"))
        digest = hashlib.md5((folder / f"{variant}.zip").read_bytes()).hexdigest()
        (folder / f"{variant}.zip.md5").write_text(f"MD5 ({variant}.zip) = {digest}\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr("martlet.models.data.movielens.URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


@pytest.mark.parametrize("variant", ARCHIVES)
def test_a_download_is_unpacked_and_kept(site, tmp_path, variant):
    train, valid = get_movielens(tmp_path / "cache", variant)
    row = valid.to_arrow(["userId", "title", "genres", "zipcode", "rating_binary"]).to_pylist()[0]
    assert list(row.values()) == [1, 'Café: "One"', ["Drama", "War"], "01234", 1]
    assert len(train.schema.select_by_tag(Tags.USER)) == 5
    (site / f"{variant}.zip").unlink()
    assert get_movielens(tmp_path / "cache", variant)[0].to_arrow() == train.to_arrow()
    with pytest.raises(ValueError, match=f"holds {variant}"):
        get_movielens(tmp_path / "cache" / variant, "ml-25m")


def test_a_damaged_download_is_refused(site, tmp_path):
    with (site / "ml-1m.zip").open("ab") as archive:
        archive.write(b"more")
    with pytest.raises(OSError, match="MD5"):
        get_movielens(tmp_path / "cache", "ml-1m")
    assert not list((tmp_path / "cache").iterdir())
