"""Cluster files and saved plans."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import ROOT

import loftnn
from loftnn import Cluster, Plan, Stage
from loftnn.units import format_rate, parse_bytes, parse_bytes_per_second, parse_seconds

CLUSTER = """
[[device]]
name = "edge"
site = "field"
speed = 0.45
count = 2
memory = "2 GiB"
data = true

[[device]]
name = "cloud"
gflops = 90

[[link]]
between = ["edge-1", "cloud"]
rate = "8 Mbit/s"

[[link]]
between = ["field", "cloud"]
rate = ["16 Mbit/s", "80 Mbit/s"]
delay = "25 ms"
shared = true

[default_link]
rate = "100 Mbit/s"
"""


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "cluster.toml").write_bytes(text.encode(encoding))
    return Cluster.load(tmp_path / "cluster.toml")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLUSTER, "utf-8"),
        (CLUSTER.replace("\n", "\r\n"), "utf-8-sig"),
        (CLUSTER, "utf-16"),
        (
            CLUSTER.replace("name", "Name")
            .replace("[link]", "[LINK]")
            .replace('["field', '["Field'),
            "utf-8",
        ),
        (
            CLUSTER.replace("100 Mbit/s", "12.5MB/s")
            .replace("2 GiB", "2048 mib")
            .replace("25 ms", ".025 S"),
            "utf-8",
        ),
    ],
)
def test_a_cluster_file_means_the_same_however_it_is_typed(tmp_path, text, encoding):
    cluster = load(tmp_path, text, encoding)
    assert [(m.name, m.speed, m.gflops, m.memory_bytes, m.data) for m in cluster.members] == [
        ("edge-0", 0.45, None, 2 << 30, True),
        ("edge-1", 0.45, None, 2 << 30, True),
        ("cloud", None, 90, None, False),
    ]
    rates = [[math.inf, 12.5, 2], [12.5, math.inf, 1], [10, 1, math.inf]]
    np.testing.assert_allclose(cluster.bytes_per_second / 1e6, rates)
    np.testing.assert_allclose(cluster.delay_seconds, [[0, 0, 0.025], [0, 0, 0], [0.025, 0, 0]])
    assert np.argwhere(cluster.media >= 0).tolist() == [[0, 2], [2, 0]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"100 Mbit/s"', "100", 'default_link, rate: 100 is no number with a unit.*"100 Mbit/s"'),
        ("8 Mbit/s", "8 mb/s", "link 1, rate: '8 mb/s' may be bits or bytes"),
        ("2 GiB", "1,5 GB", "device 1, memory"),
        ("25 ms", "25 m", "link 2, delay"),
        ("speed =", "sped =", "device 1: unknown key 'sped'. Did you mean 'speed'"),
        ("gflops = 90", "", "device 2: give either 'speed'"),
        ("speed = 0.45", "speed = 0", "device 1, speed: .*greater than 0"),
        ("count = 2", "count = 99999", "count: .*at most 4096"),
        ('name = "cloud"', 'name = "Edge-1"', "device 2, name: 'Edge-1' is there twice"),
        ('"field", "cloud"', '"feld", "cloud"', "link 2, between: 'feld' is no device or site"),
        ('"field", "cloud"', '"cloud", "edge-1"', "link 2, between: an earlier link joins"),
        ('"8 Mbit/s"', "8 Mbit/s", "not valid TOML.*rate = 8 Mbit/s"),
        ("\n[[device]]", "format_version = 2\n[[device]]", "Upgrade LoftNN"),
    ],
)
def test_a_mistake_in_a_cluster_file_names_the_key(tmp_path, old, new, message):
    with pytest.raises(loftnn.LoftError, match=message):
        load(tmp_path, CLUSTER.replace(old, new, 1))


def test_the_usual_spellings_of_units():
    for text in (
        "100 Mbit/s",
        "100Mbps",
        "100 mbps",
        "12.5 MB/s",
        "100 MBIT/S",
        "0.1 Gb/s",
        "12.5 MBps",
    ):
        assert parse_bytes_per_second(text) == pytest.approx(12.5e6), text
    assert [parse_bytes(text) for text in ("2GiB", "2 gb", "2G", "2 Gi")] == [
        2**31,
        2e9,
        2e9,
        2**31,
    ]
    assert [parse_seconds(t) for t in ("2 s", "2000 MS", "2e6 \N{MICRO SIGN}s", "2 seconds")] == [
        2
    ] * 4


@given(st.floats(1, 1e12))
def test_a_rate_that_was_written_reads_back(rate):
    assert parse_bytes_per_second(format_rate(rate)) == pytest.approx(rate, rel=0.006)


@given(st.text("0123456789.e+-_, kKmMgGiIbBtps/", max_size=12))
def test_any_text_is_a_finite_quantity_or_a_plain_error(text):
    for parse in (parse_bytes, parse_bytes_per_second, parse_seconds):
        try:
            assert 0 <= parse(text) < math.inf
        except ValueError as error:
            assert repr(text) in str(error)


def test_a_plan_is_saved_whole(tmp_path):
    stages = [
        Stage(0, np.arange(2), [3, 0.5], in_flight=3),
        Stage("layer3", [2], budget=0.5, deferred=0),
    ]
    extras = {
        "predicted_step_seconds": 1.5,
        "predicted_peak_bytes": {0: 7},
        "model": "m",
        "explanation": "a\nb",
    }
    plan = Plan(stages, 4, **extras)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded == plan and {name: getattr(loaded, name) for name in extras} == extras


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format_version": 1, "stages": [', "not a saved plan"),
        ('{"format_version": 3}', "Upgrade LoftNN"),
        ('{"stages": []}', "format_version: this key is missing"),
        (
            json.dumps({"format_version": 1, "stages": [{"start": 0, "rank": [0]}]}),
            "stages 1: unknown key",
        ),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(loftnn.PlanError, match=message):
        Plan.load(tmp_path / "plan.json")


def test_a_plan_of_format_2_still_opens():
    plan = Plan.load(ROOT / "tests" / "fixtures" / "plan-2.json")
    assert (plan.compression, plan.coded_links) == ("int4", ((0, 1), (1, 0)))


def test_files_of_format_1_still_open():
    plan = Plan.load(ROOT / "tests" / "fixtures" / "plan-1.json")
    assert plan.stages[1] == Stage(16, [2], [4], 0.5, in_flight=1, deferred=0)
    assert plan.predicted_peak_bytes == {0: 800_000_000, 1: 750_000_000, 2: 900_000_000}
    cluster = Cluster.load(ROOT / "tests" / "fixtures" / "cluster-1.toml")
    assert cluster.members[1].gflops == 41.5 and cluster.bytes_per_second[1, 0] == 11.25e6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("a = " + "{a = " * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("a." * 200_000 + "a = 1", "nested too deeply"),
        ('memory = "1e308 TB"', "is too large"),
        ('[default_link]\nrate = "1e308 Tbit/s"', "is too large"),
        ('[default_link]\ndelay = "1e308 days"', "is too large"),
        ("count = " + "9" * 5000, "400 digits or more"),
        ("count = 0x" + "f" * 5000, "400 digits or more"),
        ("gflops = " + "9" * 399, "gflops"),
    ],
    ids=range(9),
)
def test_a_cluster_file_past_a_limit_is_refused(tmp_path, line, message):
    with pytest.raises(loftnn.LoftError, match=message):
        load(tmp_path, f'[[device]]\nname = "a"\nspeed = 1\n{line}')


@pytest.mark.parametrize(("key", "name"), [('site = "field"', "field"), ("count = 1", "edge")])
def test_a_link_inside_a_site_that_has_one_device_left_is_unused(tmp_path, key, name):
    device = f'[[device]]\nname = "edge"\nspeed = 1\n{key}\n'
    link = f'[[link]]\nbetween = ["{name}", "{name}"]\nrate = "1 Mbit/s"'
    link += "  # " + "10.0.0.1 " * 20
    assert load(tmp_path, device + link).bytes_per_second.tolist() == [[math.inf]]
