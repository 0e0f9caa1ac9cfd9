"""What a bare `loftnn join` runs. It gets settings, a configuration and tensors, and no code."""

from loftnn.cli import train
from loftnn.cli.brief import settings_from
from loftnn.comm.rendezvous import open_rendezvous
from loftnn.configuration import ProcessConfiguration


def run() -> None:
    """Asks rank 0 what it trains, and serves as a rank without data."""
    process = ProcessConfiguration.from_env()
    with open_rendezvous(process) as rendezvous:
        brief = rendezvous.brief()
        settings = settings_from(brief["settings"])
        if settings.recipe != "finetune":
            return train.follow(settings, process, brief)
        from loftnn.cli import finetune

        finetune.follow(settings, process, brief)
