import io
import json
import pickle
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.state import table_state

import martlet.embeddings as de
from martlet.embeddings.state import frames
from martlet.embeddings.state.table_format import read_table, table_payloads

KEYS = {
    "int64": st.integers(-(2**63), 2**63 - 1) | st.sampled_from([0, -1, 1, 2**63 - 1, -(2**63)]),
    "uint64": st.integers(0, 2**64 - 1) | st.sampled_from([0, 1, 2**63, 2**64 - 1]),
    "string": st.text(max_size=40) | st.sampled_from(["", "\0", "a", "a\0", "a\n"]),
}


def to_bytes(payloads):
    file = io.BytesIO()
    frames.write_frames(file, payloads)
    return file.getvalue()


def from_bytes(saved):
    return read_table(frames.read_frames(io.BytesIO(saved)))


@pytest.mark.parametrize("key_dtype", KEYS)
@given(data=st.data())
def test_it_behaves_like_a_dict_and_survives_a_save(key_dtype, data):
    table, expected = de.Table(3, key_dtype=key_dtype), {}
    universe = data.draw(st.lists(KEYS[key_dtype], min_size=1, max_size=30, unique=True))
    for step, removing in enumerate(data.draw(st.lists(st.booleans(), max_size=8))):
        keys = data.draw(st.lists(st.sampled_from(universe), unique=True))
        if removing:
            table.remove(keys)
            expected = {key: row for key, row in expected.items() if key not in keys}
        else:
            rows = [[step, i, 1] for i in range(len(keys))]
            table.assign(keys, rows)
            expected |= zip(keys, rows, strict=True)
    for copy in (table, from_bytes(to_bytes(table_payloads(table.snapshot())))):
        assert copy.lookup(universe).tolist() == [expected.get(key, [0, 0, 0]) for key in universe]
        assert copy.contains(universe).tolist() == [key in expected for key in universe]
        assert copy.keys().tolist() == sorted(expected)
        assert copy.to_df().to_numpy().tolist() == [expected[key] for key in sorted(expected)]


def test_many_rows_round_trip_over_many_chunks():
    table, rows = de.Table(5), np.random.default_rng(0).normal(size=(100_003, 5)).astype("float32")
    table.assign(np.arange(len(rows)) - 50, rows)
    payloads = [
        [np.concatenate([frames.as_bytes(p) for p in pieces])] for pieces in table_payloads(table.snapshot())
    ]
    assert len(payloads) > 10
    np.testing.assert_array_equal(from_bytes(to_bytes(payloads)).to_df(), rows)


def test_a_snapshot_holds_one_moment_while_another_thread_writes():
    table, stop = de.Table(4), threading.Event()
    table.assign(np.arange(20_000), np.zeros((20_000, 4)))

    def write():
        generation = 0
        while not stop.is_set():
            size = 20_000 + (generation := generation + 1)
            table.assign(np.arange(size), np.full((size, 4), generation))

    (writer := threading.Thread(target=write)).start()
    try:
        copies = [from_bytes(to_bytes(table_payloads(table.snapshot()))).to_df() for _ in range(10)]
    finally:
        stop.set()
        writer.join()
    assert all((copy.to_numpy() == len(copy) - 20_000).all() for copy in copies)


def test_freed_records_are_used_again():
    table, sizes = de.Table(8), []
    for start in range(0, 50_000, 5_000):
        table.assign(np.arange(start, start + 5_000), np.ones((5_000, 8)))
        table.remove(table.keys())
        sizes.append(table.nbytes)
    assert sizes[-1] <= 1.2 * sizes[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.lookup([1.5]), "integers or"),
        (lambda t: t.lookup(np.array([1.0])), "integers or"),
        (lambda t: t.lookup(["1"]), "'users' has int64 keys"),
        (lambda t: t.lookup([2**63]), "out of range"),
        (lambda t: t.lookup([-1, 2**63]), "out of range|64 bits"),
        (lambda t: t.assign([1, "a"], np.ones((2, 2))), "all integers or all strings"),
        (lambda t: t.assign([1, 1], np.ones((2, 2))), "twice"),
        (lambda t: t.assign([1], np.ones((1, 3))), r"shape \(1, 2\)"),
        (lambda t: t.assign([1], [[np.nan, 0]]), "not finite"),
        (lambda t: de.Table(0), "dim"),
        (lambda t: de.Table(2, "glorot_uniform"), "initializer"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    table = de.Table(2, name="users")
    table.assign([1], [[3, 4]])
    before = table_state(table)
    with pytest.raises(ValueError, match=message):
        call(table)
    assert table_state(table) == before


def test_a_bare_table_does_not_pickle_as_a_dead_handle():
    with pytest.raises(TypeError, match="its layer"):
        pickle.dumps(de.Table(2))


@pytest.fixture(scope="module", params=["int64", "string"])
def saved(request):
    table = de.Table(3)
    table.assign(np.arange(20).astype(str if request.param == "string" else int), np.ones((20, 3)))
    return [
        b"".join(bytes(frames.as_bytes(p)) for p in pieces) for pieces in table_payloads(table.snapshot())
    ]


def test_every_flipped_byte_and_every_cut_is_noticed(saved):
    whole = to_bytes([payload] for payload in saved)
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :]):
            with pytest.raises(frames.DamagedError):
                from_bytes(damaged)


def test_the_reader_withstands_fuzzed_files_with_valid_checksums(saved):
    rng, refused = np.random.default_rng(0), 0
    odd = [-1, 0, 2**31, 2**40, 2**70, 1.5, None, "x", [], {}]
    for _ in range(3000):
        payloads = [bytearray(payload) for payload in saved]
        target = payloads[rng.integers(len(payloads))]
        if target is payloads[0]:
            fields = json.loads(target)
            target[:] = json.dumps(fields | {rng.choice(list(fields)): odd[rng.integers(len(odd))]}).encode()
        else:
            for at in rng.integers(0, min(len(target), rng.choice([8, 10**6])), 3):
                target[at] = rng.integers(256)
            del target[rng.integers(2 * len(target)) :]
        try:
            table = from_bytes(to_bytes([bytes(payload)] for payload in payloads))
        except ValueError:
            refused += 1
        else:
            assert len(table.keys()) == len(table) == 20
    assert 1000 < refused < 3000


def test_a_newer_format_asks_for_an_upgrade(saved):
    newer = json.dumps(json.loads(saved[0]) | {"version": frames.FORMAT_VERSION + 1}).encode()
    with pytest.raises(ValueError, match="upgrade Martlet"):
        from_bytes(to_bytes([payload] for payload in [newer, *saved[1:]]))


@pytest.mark.parametrize("dim,key_dtype", [(1, "int64"), (4096, "uint64")])
def test_merging_another_kind_of_table_is_refused(dim, key_dtype):
    table, other = de.Table(4096, key_dtype="int64"), de.Table(dim, key_dtype=key_dtype)
    other.assign([1], np.ones((1, dim)))
    with pytest.raises(ValueError, match=f"the other has width {dim} and {key_dtype}"):
        table.merge(other)
