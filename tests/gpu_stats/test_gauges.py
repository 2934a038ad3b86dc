import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_gpustats._gpu.sampler import Samples, WindowMeans, add_sample


def sample(gauges, value, now, lifetime_s=10.0):
    gauges["key"] = add_sample(gauges.get("key"), value, now, lifetime_s)


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    st.lists(
        st.lists(
            st.tuples(st.integers(1, 500).map(lambda ticks: ticks / 100), st.integers(0, 1000)), min_size=1, max_size=8
        ),
        max_size=5,
    )
)
def test_each_window_is_the_mean_of_its_samples_weighted_by_time(windows):
    gauges, now = {}, 0.0
    means = WindowMeans(gauges)
    means.resume()
    sample(gauges, 123.0, now)
    for window in windows:
        for seconds, value in window:
            now += seconds
            sample(gauges, value, now)
        expected = sum(seconds * value for seconds, value in window) / sum(seconds for seconds, _ in window)
        assert means.take(now) == {"key": pytest.approx(expected, abs=1e-6)}


def test_an_empty_window_repeats_a_fresh_reading_and_never_a_stale_one():
    gauges = {}
    means = WindowMeans(gauges)
    means.resume()
    sample(gauges, 7.0, 0.0, lifetime_s=1.0)
    assert means.take(0.5) == means.take(1.0) == {"key": 7.0}
    assert means.take(1.1) == {}


def test_neither_a_pause_nor_a_gap_in_the_samples_counts():
    gauges = {}
    means = WindowMeans(gauges)
    means.resume()
    sample(gauges, 0.0, 0.0)
    sample(gauges, 10.0, 1.0)
    means.pause()
    sample(gauges, 900.0, 2.0)
    means.resume()
    sample(gauges, 900.0, 100.0)
    sample(gauges, 30.0, 103.0)
    assert means.take(103.0) == {"key": (10 * 1 + 30 * 3) / 4}


def test_a_slow_reading_is_taken_more_often_as_a_run_starts():
    samples = Samples([0], ["gpu{i}/sm.active_pct"], interval_s=0.125, on_error=print)
    (query,) = samples.queries
    times = []
    for now in (tick / 8 for tick in range(40)):
        if now >= query.due_at:
            samples.record(query, (50.0, 50.0), now)
            times.append(now)
    assert times == [0, 0.125, 0.25, 0.5, 1, 2, 3.25, 4.5]
