"""`loftnn host` and `loftnn join`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from loftnn.comm.lobby import MOST_DEVICES
from loftnn.configuration import timeout_from_env
from loftnn.errors import InputError
from loftnn.launch import hosting, joining
from loftnn.launch.invitation import VARIABLE, Invitation


def host(
    context: Context,
    command: Annotated[list[str], Argument(help="What this device runs as rank 0, after --.")],
    devices: Annotated[
        int, Option(min=2, max=MOST_DEVICES, help="How many train together, with this one.")
    ],
    port: Annotated[
        int | None,
        Option(min=1, max=65535, help=f"The one open TCP port. By default {hosting.DEFAULT_PORT}."),
    ] = None,
    address: Annotated[
        str | None, Option(help="Where the others reach this machine. By default its own address.")
    ] = None,
) -> None:
    """Print an invitation, wait for the other devices, and run a command. All is encrypted.

    To use an invitation again, put it into LOFTNN_INVITATION.
    """
    if command != after_dashes():
        raise InputError(
            "loftnn host takes --devices, --port and --address, and then the command after --."
        )
    _check_own(context, hosting.own_arguments(command))
    raise Exit(hosting.host(devices, port, address, command, timeout_from_env().total_seconds()))


def join(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="INVITATION [-- COMMAND...]",
            help="What loftnn host has printed. By default LOFTNN_INVITATION.",
        ),
    ] = None,
) -> None:
    """Join a host as one more rank. Without a command, help with its train or finetune."""
    command, words = after_dashes(), words or []
    given = words[: len(words) - len(command)] or [os.environ.get(VARIABLE, "")]
    if not given[0]:
        raise InputError("loftnn join takes the invitation that loftnn host has printed. Add it.")
    if given[1:]:  # no word is repeated here, since any may be the invitation
        raise InputError(
            "loftnn join takes the invitation that loftnn host has printed, and no options. If "
            "this device is to run a command, put that after --."
        )
    seconds = timeout_from_env().total_seconds()
    raise Exit(joining.join(Invitation.parse(given[0]), command, seconds))


def help_host() -> None:
    """What a bare `loftnn join` starts."""
    os.environ["HF_HUB_OFFLINE"] = "1"  # no setting of the host's can make it download anything
    from loftnn.cli import helper

    helper.run()


def _check_own(context: Context, words: list[str]) -> None:
    """Finds the plain mistakes in a `train` or `finetune` before anybody is invited."""
    if words[:1] in (["train"], ["finetune"]):
        root: Any = context.find_root().command
        given = root.get_command(context, words[0]).make_context(f"loftnn {words[0]}", words[1:])
        if given.params["nproc"]:
            raise InputError(
                "Each device is one rank, so drop --nproc. For more, run loftnn join here too."
            )
        if (data := given.params["data"]) and not Path(data).exists():
            raise InputError(f"There is no {data}. The host needs the data: check --data.")


def after_dashes() -> list[str]:
    return sys.argv[[*sys.argv, "--"].index("--") + 1 :]
