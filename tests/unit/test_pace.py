"""How often the watchdog takes a full look."""

import pytest

from nbguard.gather.observer import Poll
from nbguard.guarding.pace import CALM_TICK_S, TICK_S, Pace


def looks(glance_at, timeout=None, until=30):
    """The times of the looks from 10 s on."""
    pace, now, found = Pace(), TICK_S, []
    while now < until:
        if pace.wants_assessment(Poll(now, **glance_at(now)), timeout):
            pace.assessed(now)
            found.append(now)
        now += CALM_TICK_S if pace.calm else TICK_S
    return [at for at in found if at >= 10]


@pytest.mark.parametrize(
    ("glance_at", "timeout", "every"),
    [
        pytest.param(lambda now: {"place": now}, None, 2, id="batches flow"),
        pytest.param(lambda now: {"cpu": now}, None, 2, id="one long native call"),
        pytest.param(lambda now: {"cpu": now}, 5, 0.4, id="which may be a spinning wait, under a timeout"),
        pytest.param(lambda now: {"explained": True}, None, 2, id="a sleep, or short waits for data"),
        pytest.param(lambda now: {"place": now, "wary": True}, None, 1, id="a gauge rises"),
        pytest.param(lambda now: {}, None, 0.4, id="nothing moves"),
        pytest.param(lambda now: {"place": now, "news": True}, None, 0.2, id="news"),
    ],
)
def test_the_time_between_looks(glance_at, timeout, every):
    assert len(looks(glance_at, timeout)) == pytest.approx(20 / every, abs=1)


@pytest.mark.parametrize("onset", [10, 10.3, 10.9, 11.7])
def test_news_is_looked_at_within_half_a_second(onset):
    found = looks(lambda now: {"place": now, "news": now >= onset})

    assert min(at for at in found if at >= onset) - onset < 0.5


@pytest.mark.parametrize(
    ("glance", "since_poll", "silence", "rests"),
    [
        ({}, 0.8, 0.01, True),
        ({}, 1.2, 0.01, False),
        ({}, 0.4, 0.1, False),
        ({"wary": True}, 0.2, 0.01, False),
        ({"news": True}, 0.2, 0.01, False),
    ],
)
def test_polls_are_left_out_only_while_batches_flow_calmly(glance, since_poll, silence, rests):
    pace = Pace()
    pace.wants_assessment(Poll(10, **glance), None)

    assert pace.may_rest(10 + since_poll, silence) is rests
