from types import SimpleNamespace

import pytest

from edgeproof.audit import forecast


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(forecast, "time", clock := SimpleNamespace(now=0.0, monotonic=lambda: clock.now))
    return clock


def said(clock, seconds_an_image, real, recalled=0):
    lines = []
    (own := forecast.Forecast([500, 2000], 5000, 2, lines.append)).estimate(2 * seconds_an_image)
    for start, size in ((0, 500), (500, 2000)):
        own.begin(start, size)
        for done in range(start + 100, size + 1, 100):
            clock.now += 100 * real * (done > recalled)
            own.advance(done, 100 * (done > recalled))
    return lines


def test_a_good_estimate_stands_and_a_larger_sample_gets_its_own(clock):
    assert said(clock, 0.6, 0.7) == [
        "Auditing 500 images will take about 5 minutes. If they do not settle it, the sample grows to at most 2,000.",
        "The sample grows to 2,000, which takes about 15 minutes more.",
    ]


@pytest.mark.parametrize(("real", "rest"), [(1.5, "about 10 minutes"), (0.3, "about 2 minutes")])
def test_a_poor_estimate_is_corrected_once(clock, real, rest):
    assert said(clock, 0.6, real)[1:-1] == [f"At this pace, the rest will take {rest}."]


def test_images_from_an_interrupted_run_say_nothing_of_the_pace(clock):
    assert said(clock, 0.6, 0.6, recalled=300) == said(clock, 0.6, 0.6)
