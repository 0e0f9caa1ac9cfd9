"""`loftnn host` and `loftnn join`, as real commands on loopback."""

import contextlib
import secrets
import socket
import sys

import psutil
import pytest
import tiny
from hosting import Devices
from hypothesis import given
from hypothesis import strategies as st
from launching import LOFTNN, ROOT, run

from loftnn.errors import InputError
from loftnn.host import free_port
from loftnn.launch import joining
from loftnn.launch.invitation import Invitation

SUPPORT = ROOT / "tests" / "support"
SHOW = "import os; print('I am', *map(os.environ.get, ['RANK', 'LOCAL_RANK', 'WORLD_SIZE']))"
PYTHON = [sys.executable, "-c"]
TOKEN = "0123456789abcdef" * 4


@pytest.fixture
def devices(tmp_path):
    with contextlib.closing(Devices(tmp_path)) as found:
        yield found


@given(st.text() | st.builds("{}@{}:{}".format, st.just(TOKEN), st.text(), st.integers()))
def test_any_text_is_an_invitation_or_an_error_that_does_not_repeat_it(text):
    try:
        found = Invitation.parse(text)
    except InputError as error:
        assert TOKEN not in str(error)
    else:
        assert Invitation.parse(f" {found.text}\r\n") == found and TOKEN not in repr(found)


def test_ranks_are_given_out_on_arrival_and_the_host_lists_who_has_come(devices):
    host = devices.host(3, *PYTHON, SHOW)
    assert len(host.invitation.partition("@")[0]) == 64
    early = devices.join("early", host, *PYTHON, SHOW)
    host.wait_for(r"Rank 1: \S+, .* with \d+ cores?, [\d.]+ GiB\nWaiting for 1 more device\.")
    early.process.kill()
    bare = devices.join("bare", host)
    assert "Give the same to loftnn join, after --" in bare.ends(1)
    host.wait_for("Rank 1 has left")
    first = devices.join("first", host, *PYTHON, SHOW)
    first.wait_for("Waiting for 1 more")
    second = devices.start("second", "join", "--", *PYTHON, SHOW, LOFTNN_INVITATION=host.invitation)
    for rank, device in enumerate((host, first, second)):
        assert f"I am {rank} {rank} 3" in device.ends()
    assert "Turned away" in host.output and host.output.count(host.invitation[:64]) == 1


def test_a_restarted_host_uses_its_invitation_again_and_keeps_those_that_wait(devices):
    host = devices.host(3, *PYTHON, SHOW)
    first = devices.join("first", host, *PYTHON, SHOW)
    first.wait_for("Waiting for 1 more")
    host.process.kill(), host.process.wait()
    words = "host", "--devices", 2, "--", *PYTHON, SHOW
    again = devices.start("host", *words, LOFTNN_INVITATION=host.invitation)
    assert again.invitation == host.invitation
    assert "I am 0 0 2" in again.ends() and "I am 1 1 2" in first.ends()


def test_a_wrong_token_and_other_versions_each_get_their_own_message(devices, monkeypatch):
    host = devices.host(2, "loftnn", "finetune", "model", "--data", ".")
    right = Invitation.parse(host.invitation)
    with pytest.raises(InputError, match="does not accept this invitation's token"):
        joining.join(Invitation(secrets.token_hex(32), right.host, right.port), [], 60)
    with monkeypatch.context() as patch:
        patch.setattr(joining, "VERSION", "9.9")
        with pytest.raises(InputError, match=r"host has LoftNN 0\.1.*device has 9\.9"):
            joining.join(right, [], 60)
    monkeypatch.setattr(joining, "library_version", lambda name: "1.0")
    with pytest.raises(InputError, match=r"host has transformers \d.*device has 1\.0"):
        joining.join(right, [], 60)
    assert host.wait_for("(?s)Turned away.*LoftNN.*Turned away.*transformers")
    assert host.process.poll() is None


@pytest.mark.parametrize(("listens", "message"), [(0, "Nothing listens"), (1, "No host answers")])
def test_a_host_out_of_reach_gets_its_own_message(monkeypatch, listens, message):
    monkeypatch.setattr(joining, "_REACH_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        port = mute.getsockname()[1] if listens else free_port()
        with pytest.raises(Exception, match=f"{message} at 127.0.0.1:{port}"):
            joining.join(Invitation(TOKEN, "127.0.0.1", port), [], 60)


def test_bad_arguments_are_refused_without_repeating_an_invitation():
    invitation = f"{TOKEN}@127.0.0.1:9"
    for words, message in [
        (["join"], "takes the invitation"),
        (["join", invitation, "python", "a.py"], "put that after --"),
        (["join", "--", invitation], "takes the invitation"),
        (["join", invitation[40:]], "has 24 characters"),
        (["host", "--devices", 2, "loftnn", "train", "gpt"], "the command after --"),
        (["host", "--devices", 2, "--address", "a:1", "--", "true"], "without a port"),
        (["host", "--devices", 2, "--", invitation], "names no program"),
        (
            ["host", "--devices", 2, "--", "loftnn", "train", "gpt", "--data", "no"],
            "There is no no",
        ),
        (["host", "--devices", 2, "--", "loftnn", "train", "gpt", "--nproc", 2], "drop --nproc"),
    ]:
        errors = run(*LOFTNN, *words, status=1).stderr
        assert message in errors and TOKEN[40:] not in errors


def test_a_host_whose_command_fails_at_once_ends_those_that_have_joined(devices):
    host = devices.host(2, *PYTHON, "exit(3)")
    guest = devices.join("guest", host, *PYTHON, "import time; time.sleep(500)")
    assert "command has ended with status 3" in guest.ends(1)
    host.ends(3)


@pytest.mark.system
def test_a_device_whose_command_fails_to_start_may_try_again(devices):
    command = [*PYTHON, "from loftnn.strategies import LoftStrategy; LoftStrategy().init()"]
    host = devices.host(2, *command)
    devices.join("guest", host, *PYTHON, "exit(2)").ends(2)
    host.wait_for("rank 1 has ended with status 2")
    devices.join("guest", host, *command).ends(), host.ends()


@pytest.mark.system
def test_a_bare_join_helps_with_finetune_and_uses_nothing_that_only_linux_has(devices, tmp_path):
    (tmp_path / "host").mkdir()
    tiny.save("llama", tmp_path / "host" / "model")
    tiny.write_lines(tmp_path / "host" / "chats.jsonl", tiny.chats(20))
    words = ["finetune", "model", "--data", "chats.jsonl", "--lora", 2, "--steps", 6, "--lr", 0.01]
    elsewhere = {"PYTHONPATH": str(SUPPORT / "not_linux")}
    host = devices.host(2, "loftnn", *words, "--parallelism", "pipeline", **elsewhere)
    guest = devices.join("guest", host, **elsewhere)
    guest.wait_for("This device is rank 1")
    token, port = host.invitation[:64], Invitation.parse(host.invitation).port
    host.wait_for("Data:")
    for device in (host, guest):
        assert token not in " ".join(device.child().cmdline())
    found = host.child().net_connections()
    assert [c.laddr.port for c in found if c.status == psutil.CONN_LISTEN] == [port]
    assert "Wrote the adapter" in host.ends()
    guest.ends()
    alone = devices.start("host", *words, "--out", "alone")
    assert host.wait_for("Validation after.*")[0] == alone.wait_for("Validation after.*")[0]
    files = [file for file in tmp_path.rglob("*") if file.is_file() and file.suffix != ".log"]
    assert not any(token.encode() in file.read_bytes() for file in files)
    assert token not in guest.output and host.output.count(token) == 1


@pytest.mark.system
@pytest.mark.faults
def test_with_recovery_a_new_device_joins_and_a_host_and_a_guest_come_back(devices, tmp_path):
    command = [sys.executable, SUPPORT / "joined.py", tmp_path / "stop"]
    host = devices.host(2, *command)
    first = devices.join("first", host, *command)
    host.wait_for(r"With \[0, 1\]")
    second = devices.join("second", host, *command)
    host.wait_for(r"With \[0, 1, 2\]")
    first.child().kill()
    first.ends(137), host.wait_for(r"With \[0, 2\]")
    first = devices.join("first", host, *command)
    first.wait_for(r"(?s)rank 1.*With \[0, 1, 2\]")
    host.process.kill()  # its command ends with it
    first.wait_for(r"With \[1, 2\]")
    host = devices.start(
        "host", "host", "--devices", 2, "--", *command, LOFTNN_INVITATION=host.invitation
    )
    host.wait_for(r"(?s)under way.*With \[0, 1, 2\]")
    (tmp_path / "stop").touch()
    assert all("The weights are right" in device.ends() for device in (host, first, second))


@pytest.mark.system
@pytest.mark.faults
@pytest.mark.long
def test_a_bare_device_joins_a_finetune_that_runs(devices, tmp_path):
    (tmp_path / "host").mkdir()
    tiny.save("llama", tmp_path / "host" / "model")
    tiny.write_lines(tmp_path / "host" / "chats.jsonl", tiny.chats(20))
    words = ["finetune", "model", "--data", "chats.jsonl", "--steps", 100_000, "--recover"]
    host = devices.host(2, "loftnn", *words, "--parallelism", "pipeline", PYTHONUNBUFFERED="1")
    first = devices.join("first", host)
    host.wait_for("Validation before")
    late = devices.join("late", host)
    host.wait_for("goes on with ranks 0, 1 and 2")
    first.child().kill()
    host.wait_for("goes on with ranks 0 and 2")
    host.child().terminate()  # which asks all to save and stop
    assert "Saved step" in host.ends(143)
    late.ends()
