"""Contact windows in cluster files, and planning around them."""

import itertools

import models
import pytest
from ranks import on_ranks
from reference import trainer_for

import loftnn
from loftnn.errors import InputError
from loftnn.launch.timetable import FaultSchedule

DEVICES = """
[[device]]
name = "satellite"
speed = 1.5
[[device]]
name = "ground"
speed = 1
count = 2
[[link]]
between = ["satellite", "ground"]
rate = "100 Gbit/s"
"""
ISS = """[link.contact]
tle = '''ISS (ZARYA)
1 25544U 98067A   14020.93268519  .00009878  00000-0  18200-3 0  5082
2 25544  51.6498 109.4756 0003572  55.9686 274.8005 15.49815350868473'''
latitude = "40.8939 deg"
longitude = "-83.8917 deg"
elevation = "30 deg"
start = 2014-01-23T00:00:00Z
"""


@pytest.fixture
def load(tmp_path):
    def loaded(contact):
        (tmp_path / "cluster.toml").write_text(DEVICES + contact)
        return loftnn.Cluster.load(tmp_path / "cluster.toml")

    return loaded


def first_windows(cluster):
    return list(itertools.islice(cluster.contact(2, 0).windows(), 2))


def test_each_form_gives_its_windows(load):
    periodic = load('contact = { up = "8 min", every = "1.5 h", after = "10 s" }')
    assert first_windows(periodic) == [(10, 490), (5410, 5890)] and not periodic.contact(1, 2)
    assert first_windows(load('contact = { windows = [["1 s", "2 min"]] }')) == [(1, 120)]
    # skyfield's manual has these passes: from 06:25:37 to 06:28:19, and from 12:54:56 to 12:57:58.
    times = list(itertools.chain(*first_windows(load(ISS))))
    assert times == pytest.approx([23137, 23299, 46496, 46678], abs=2)


@pytest.mark.parametrize(
    ("contact", "message"),
    [
        ('contact = { up = "6 s" }', "give 'up' and 'every'"),
        ('contact = { up = "60 s", every = "6 s" }', "shorter than 'every'"),
        ('contact = { up = 6, every = "60 s" }', "contact, up: 6 is no number with a unit"),
        ('contact = { windows = [["5 s", "9 s"], ["8 s", "20 s"]] }', "without overlap"),
        (ISS.replace("51.6498", "51.6499"), "line 2 fails its checksum"),
        (ISS.replace("   14020", " 14020"), "69 characters"),
        (ISS.replace('"40.8939 deg"', "40.9"), "latitude.*48.1 deg"),
        (ISS.replace(":00Z", ":00"), "time zone"),
        (ISS.replace("T00:00:00Z", ""), "a date and a time"),
    ],
)
def test_a_bad_contact_is_named(load, contact, message):
    with pytest.raises(InputError, match=message):
        load(contact)


def test_a_stale_tle_is_refused(load):
    with pytest.raises(InputError, match="367 days from the epoch"):
        next(load(ISS.replace("start = 2014", "start = 2015")).contacts[0].windows())


@pytest.mark.slow
def test_no_plan_spans_a_contact_however_fast_its_link(load):
    cluster = load('contact = { up = "59 s", every = "60 s" }')
    task = models.build(models.gpt, 64)
    options = loftnn.PlanOptions(parallelism="data")
    plan = loftnn.make_plan(task.model, (task.inputs, task.targets), cluster, options, task.loss_fn)
    assert cluster.sites() == [[0], [1, 2]]
    assert sorted(plan.stages[0].ranks) in cluster.sites()

    @on_ranks(3)
    def _(rank):
        with pytest.raises(loftnn.PlanError, match=r"sites=loftnn.Sites\(\[\[0\], \[1, 2\]\]\)"):
            trainer_for(task, loftnn.PlanOptions(cluster=cluster))


def test_the_emulator_s_timetable_follows_the_windows_at_its_time_scale(load):
    with FaultSchedule(load(ISS), [], 100) as timetable:
        assert [fault.action for fault in timetable.due(231)] == ["close"]
        (opening,) = timetable.due(232)
        assert opening.action == "open" and set(opening.links) == {(0, 1), (0, 2), (1, 0), (2, 0)}
