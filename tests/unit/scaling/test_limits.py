"""Admission and eviction, against a plain Python model of them."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scaling import step, table_state
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util import tensor_util

import martlet.embeddings as de


def sgd_layer(dim=2, key_dtype="int64", **options):
    return de.DynamicEmbedding(
        dim, optimizer=keras.optimizers.SGD(1.0), seed=1, key_dtype=key_dtype, **options
    )


class Reference:
    def __init__(self, min_count, max_size, eviction, ttl_steps, max_waiting):
        vars(self).update(locals(), rows={}, waiting={}, step=0, inserted=0, evicted=0)

    def train(self, ids, counted):
        self.step += 1
        for key in set(ids):
            sightings = ids.count(key) * counted
            count, seen = self.rows.get(key) or self.waiting.get(key) or (0, self.step)
            entry = count + sightings, self.step if sightings else seen
            if key in self.rows or self.min_count == 1 or (sightings and entry[0] >= self.min_count):
                self.inserted += key not in self.rows
                self.rows[key] = entry
                self.waiting.pop(key, None)
            elif sightings:
                self.waiting[key] = entry
        stale = [k for k, (_, seen) in self.rows.items() if seen <= self.step - (self.ttl_steps or 1e9)]
        self.evicted += self.drop(self.rows, stale, ids, 0, "lru")
        self.evicted += self.drop(self.rows, self.rows, ids, self.max_size or 1e9, self.eviction)
        self.drop(self.waiting, self.waiting, ids if counted else [], self.max_waiting, "lru")

    @staticmethod
    def drop(entries, among, spared, most, policy):
        order = sorted(set(among) - set(spared), key=lambda k: (entries[k][policy == "lru" :], k))
        leaving = order[: int(max(len(among) - most, 0))]
        for key in leaving:
            del entries[key]
        return len(leaving)


batches = st.lists(st.integers(-12, 12), max_size=9)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from(["seen"] * 5 + ["sampled", "remove", "reload"]), batches), max_size=30
    ),
    st.sampled_from([1, 1, 2, 3]),
    st.sampled_from([(None, "lru"), (3, "lru"), (8, "lru"), (3, "lfu"), (8, "lfu")]),
    st.sampled_from([None, 1, 4]),
    st.sampled_from([4, 100]),
)
def test_keys_come_and_go_as_in_the_reference(actions, min_count, size_and_policy, ttl_steps, max_waiting):
    options = dict(zip(("max_size", "eviction"), size_and_policy, strict=True))
    options |= {"min_count": min_count, "ttl_steps": ttl_steps, "max_waiting": max_waiting}
    layer, reference = sgd_layer(**options), Reference(**options)
    for action, ids in actions:
        if action == "remove":
            layer.table.remove(ids)
            reference.rows = {key: entry for key, entry in reference.rows.items() if key not in ids}
        elif action == "reload":
            layer.set_weights(layer.get_weights())
        else:
            step(layer, ids, counted=action == "seen")
            reference.train(ids, action == "seen")
        records = layer.table.records("counters")
        found = dict(
            zip(records["keys"].tolist(), map(tuple, records["counters"][:, :2].tolist()), strict=True)
        )
        assert found == reference.rows
        counts = layer.table.statistics()
        assert (counts["inserted"], counts["evicted"]) == (reference.inserted, reference.evicted)
        assert counts["waiting"] == len(reference.waiting)


@pytest.mark.parametrize("rare,other", [(5, 6), ("rare", "other")])
def test_a_rare_key_trains_the_default_row_until_it_is_admitted(rare, other):
    layer = sgd_layer(min_count=3, key_dtype="int64" if rare == 5 else "string")
    step(layer, [rare, rare, other], [0.5, 1.0])
    assert len(layer.table) == 0
    for training in (True, False):
        np.testing.assert_array_equal(layer([rare, rare * 9], training=training), [[-1.5, -3.0]] * 2)
    step(layer, [rare], [0.5, 1.0])
    first_row = sgd_layer(key_dtype=layer.table.key_dtype)([rare], training=True)
    np.testing.assert_array_equal(layer.table.lookup([rare]), first_row)
    np.testing.assert_array_equal(layer.table.lookup([other]), [[-2.0, -4.0]])
    step(layer, [rare], 1.0)
    np.testing.assert_array_equal(layer.table.lookup([rare, other]), [first_row[0] - 1, [-2.0, -4.0]])
    assert layer.table.counts().tolist() == [4]


@pytest.mark.parametrize(
    "options",
    [
        {"max_size": 20_000},
        {"max_size": 20_000, "eviction": "lfu", "ttl_steps": 2},
        {"max_size": 20_000, "eviction": "lfu", "ttl_steps": 10**6},
        {"min_count": 2, "max_waiting": 20_000},
        {"max_size": 20_000, "key_dtype": "string"},
    ],
)
def test_memory_is_flat_on_an_endless_stream(options):
    layer, sizes = sgd_layer(**options), []
    layer.table.start_delta()
    for number in range(60):
        ids = 10**7 + np.arange(9000) + 9000 * number
        step(layer, ids.astype(bytes) if "key_dtype" in options else ids)
        sizes.append(layer.table.nbytes)
    assert len(layer.table) <= 20_000
    assert max(sizes[30:]) <= 1.02 * max(sizes[:30])


def test_assigned_rows_leave_by_key_and_a_returning_key_starts_afresh():
    layer = sgd_layer(max_size=5000)
    step(layer, [0])
    first = layer.table.lookup([0])
    layer.table.assign(np.random.default_rng(0).permutation(np.arange(1, 5000)), np.ones((4999, 2)))
    for key in range(3):
        step(layer, [10_000 + key])
    assert layer.table.keys()[0] == 3
    step(layer, [0])
    np.testing.assert_array_equal(layer.table.lookup([0]), first)


def test_a_snapshot_keeps_what_is_evicted_while_it_is_open():
    layer = sgd_layer(min_count=2, max_size=4, max_waiting=3)
    step(layer, [1, 1, 2, 2, 3, 3, 4, 5])
    before, snapshot = table_state(layer.table), layer.table.snapshot()
    for start in range(4, 40, 6):
        step(layer, [start, start + 1, start + 1, start + 2, start + 2, start + 3])
    layer.table.snapshot = lambda: snapshot
    assert table_state(layer.table) == before | {
        name: getattr(layer.table.settings, name) for name in ("step", "slot_step", "inserted", "evicted")
    }


@pytest.mark.parametrize(
    "options",
    [{"min_count": 0}, {"max_size": 1.5}, {"ttl_steps": True}, {"eviction": "lfu"}, {"value_dtype": "int8"}],
)
def test_a_bad_limit_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        de.DynamicEmbedding(2, **options)


def test_statistics_reach_tensorboard(tmp_path):
    model = keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(1, max_size=25, name="ids")])
    model.compile("sgd", "mse")
    callback = de.callbacks.TableStatistics(tmp_path, update_freq=2)
    model.fit(np.arange(50), np.ones(50), batch_size=10, verbose=0, callbacks=[callback])
    (path,) = tmp_path.iterdir()
    logged = {
        (value.tag, event.step): tensor_util.make_ndarray(value.tensor).item()
        for event in EventFileLoader(str(path)).Load()
        for value in event.summary.value
    }
    assert [logged["tables/ids/rows", number] for number in (2, 4, 5)] == [20, 25, 25]
    assert (logged["tables/ids/inserted", 5], logged["tables/ids/evicted", 5]) == (50, 25)
    assert logged["tables/ids/bytes", 5] == model.layers[0].table.nbytes


@pytest.mark.parametrize("policy,kept", [("lru", [2, 4, 5]), ("lfu", [1, 2, 5])])
def test_evicting_by_hand_keeps_the_latest_or_the_commonest(policy, kept):
    layer = sgd_layer()
    for ids in ([1, 1, 1, 2], [3, 4, 5], [2]):
        step(layer, ids)
    rows = layer.table.lookup(kept)
    assert layer.table.evict(max_size=3, policy=policy) == 2
    assert layer.table.keys().tolist() == kept and layer.table.statistics()["evicted"] == 2
    np.testing.assert_array_equal(layer.table.lookup(kept), rows)
    assert layer.table.evict(max_size=3, policy=policy) == 0
