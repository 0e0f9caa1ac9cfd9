"""`loftnn emulate`, with real namespaces. Times are only bounded from below, which load cannot
break; benchmarks/ has the figures."""

import re
import signal
import subprocess
import sys

import psutil
import pytest
from launching import CLUSTERS, LOFTNN, losses, run

import loftnn
from loftnn.launch.faults import parse_timed
from loftnn.launch.throttle import assign_cores

system = pytest.mark.system

TWO_SENDERS = """
[[device]]
name = "hub"
speed = 1.0
[[device]]
name = "a far $one"
speed = 0.25
memory = "200 MiB"
count = 2
[[link]]
between = ["a far $one", "hub"]
rate = ["8 Mbit/s", "800 Mbit/s"]
delay = "40 ms"
shared = true
"""

MEASURE = """
import os, socket, time
start, used = time.monotonic(), time.process_time()
while time.monotonic() < start + 1.5:
    if time.monotonic() < start + 0.5:
        used = time.process_time()
print("used", time.process_time() - used)
if os.environ["RANK"] == "0":
    server = socket.create_server(("", 9000))
    peers = [server.accept()[0] for _ in range(2)]
    start = time.monotonic()
    for peer in peers:
        peer.send(b"!")
    sizes = [len(peer.makefile("rb").read()) for peer in peers]
    print("got", sum(sizes), "in", time.monotonic() - start)
else:
    while True:
        start, hub = time.monotonic(), socket.socket()
        if not hub.connect_ex((os.environ["MASTER_ADDR"], 9000)):
            break
    print("dialled in", time.monotonic() - start)
    hub.recv(1)
    hub.sendall(bytes(500_000))
"""


@pytest.fixture
def emulate(tmp_path):
    (tmp_path / "cluster.toml").write_text(TWO_SENDERS)
    return [*LOFTNN, "emulate", tmp_path / "cluster.toml", "--"]


def numbers(pattern, output):
    return list(map(float, re.findall(pattern + r" ([\d.]+)", output)))


def test_devices_that_share_a_core_take_turns():
    (first, second, fast), loads = assign_cores([0.45, 0.45, 1.0], [4, 5])
    assert (first.cores, second.cores, fast.cores) == ([5], [5], [4])
    assert (first.phase, second.phase, loads) == (0, 0.45, {4: 1.0, 5: 0.9})
    assert assign_cores([1.5], [0, 1])[0][0].duty == 0.75


@system
def test_devices_get_their_speed_and_links_their_rate_and_delay(emulate):
    output = run(*emulate, sys.executable, "-c", MEASURE).stdout
    assert [0 < used < 0.4 for used in numbers(r"one-\d\] used", output)] == [True, True]
    assert [seconds > 0.079 for seconds in numbers("dialled in", output)] == [True, True]
    assert numbers(r"\[hub\] +got 1000000 in", output)[0] > 1


@system
def test_each_device_gets_its_variables_and_its_arguments_unchanged(emulate):
    script = 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $GLOO_SOCKET_IFNAME $LOFTNN_MEMORY_LIMIT $0" >&2'
    lines = run(*emulate, "sh", "-c", script, "--a '$b'").stderr.splitlines()
    assert sorted(line.partition("]")[2].strip() for line in lines) == [
        "0 0 3 eth0  --a '$b'",
        "1 0 3 eth0 209715200 --a '$b'",
        "2 0 3 eth0 209715200 --a '$b'",
    ]


@system
@pytest.mark.faults
def test_a_device_that_outgrows_its_memory_is_killed(emulate):
    script = "import os, time; held = b'x' * (300 << 20); time.sleep(int(os.environ['RANK']) * 99)"
    errors = run(*emulate, sys.executable, "-c", script, status=137).stderr
    assert re.search(r"one-\d\] Out of memory.*has 200 MiB", errors) and "[hub]" not in errors


@system
@pytest.mark.faults
def test_scripted_kills_and_restarts_leave_the_others_running(emulate, tmp_path):
    script = f"""cd {tmp_path}
        case $RANK in
        0) until [ -e back ]; do sleep 0.1; done; echo survived ;;
        1) [ -e once ] && exec touch back
           touch once; echo restart 1 > $LOFTNN_FAULTS; sleep 99 ;;
        2) sleep 99 ;;
        esac"""
    faults = ["--fault", "1s: kill 'a far $one-1'", "--fault", "1 h: kill 0"]
    done = run(*emulate[:-1], *faults, "--", "sh", "-c", script)
    assert re.findall("ended before this fault: (.*)", done.stderr) == ["kill 0"]
    assert "survived" in done.stdout and re.search(r"1\.\d s: kill", done.stderr)


def test_a_fault_that_makes_no_sense_says_what_would():
    cluster = loftnn.Cluster.load(CLUSTERS / "continuum.toml")
    assert parse_timed("2 min: Cut field to cloud", cluster)[1].links == ((0, 2), (1, 2))
    assert parse_timed("0s: slow 2 edge-1 8 Mbit/s", cluster)[1].value == 1e6
    for text, message in [
        ("kill cloud", "needs a time"),
        ("5: kill cloud", "no number with a unit"),
        ("5s: kill clod", "Choose among edge-0"),
        ("5s: melt cloud", "write cut A B"),
        ("5s: cut cloud cloud", "no link to itself"),
        ("5s: slow cloud 0.5", "factor from 1"),
        ("5s: slow cloud edge 5", "no number with a unit"),
        ("5s: kill 'cloud", "closing quotation"),
    ]:
        with pytest.raises(loftnn.LoftError, match=message):
            parse_timed(text, cluster)


@system
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.faults
def test_nothing_is_left_after_any_exit(emulate, number):
    command = [*emulate, "sh", "-c", "setsid sleep 100 & echo started; exec sleep 100"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert all("started" in process.stdout.readline() for _ in range(3))
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert process.wait(20) in (130, -9) and len(children) == 8
    alive = psutil.wait_procs(children, 20)[1]
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@system
def test_it_needs_no_root_and_warns_of_too_few_cores(emulate):
    as_user = ["unshare", "--map-user=1000", "--map-group=1000", "taskset", "-c", "0"]
    done = run(*as_user, *emulate, "id", "-u")
    assert done.stdout.count(" 1000\n") == 3 and "need more than the 1 cores" in done.stderr


@system
def test_training_runs_under_it_and_measures_the_slow_link():
    train = [*LOFTNN, "train", "gpt", "--steps", "10", "--parallelism", "data"]
    output = run(*LOFTNN, "emulate", CLUSTERS / "edge.toml", "--", *train).stdout
    series = losses(output.replace("[edge-0] ", ""))
    assert series[-1] < series[0] and "0 edge-0, 1 edge-1" in output


def test_emulate_refuses_a_command_that_is_not_there():
    cluster = CLUSTERS / "lan.toml"
    assert "no program 'nothing'" in run(*LOFTNN, "emulate", cluster, "nothing", status=1).stderr


def test_emulate_names_an_option_that_is_not_its_own():
    lan = CLUSTERS / "lan.toml"
    for words in ([lan, "ls", "--all"], [lan, "--all", "--", "ls"], ["--all", lan, "--", "ls"]):
        errors = run(*LOFTNN, "emulate", *words, status=1).stderr
        assert "no option --all" in errors and "put -- before" in errors
