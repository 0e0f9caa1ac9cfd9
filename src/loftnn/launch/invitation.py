"""The text that lets a device join a host: a token, an address and a port."""

import os
import re
from dataclasses import dataclass, field

from loftnn.errors import InputError
from loftnn.net.keys import SHORTEST_TOKEN

VARIABLE = "LOFTNN_INVITATION"
_AROUND = " \t\r\n\"'"
_HOST = r"[\w.-]{1,253}|\[(?:[0-9a-fA-F.]{0,15}:){2,7}[0-9a-fA-F.]{0,15}\]"


@dataclass(frozen=True)
class Invitation:
    """Its `text` is a secret."""

    token: str = field(repr=False)
    host: str
    port: int

    @property
    def place(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def text(self) -> str:
        return f"{self.token}@{self.place}"

    @classmethod
    def parse(cls, text: str) -> "Invitation":
        """No error repeats the text, since most of it may be right."""
        found = re.fullmatch(
            rf"(\S+)@({_HOST}):(\d{{1,5}})", text.strip(_AROUND).removeprefix("loftnn join "), re.A
        )
        if not (found and 0 < int(found[3]) < 65536):
            raise InputError(
                "An invitation has the form TOKEN@ADDRESS:PORT, and this one does not. Copy all "
                "that loftnn host has printed after 'loftnn join'."
            )
        if len(found[1]) < SHORTEST_TOKEN:
            raise InputError(
                f"The invitation's token has {len(found[1])} characters, and needs "
                f"{SHORTEST_TOKEN} or more. Copy all of it."
            )
        return cls(found[1], found[2].strip("[]"), int(found[3]))

    def environment(self, rank: int, local_rank: int, world_size: int) -> dict[str, str]:
        """This process's environment, with the variables for a rank of the invitation's job."""
        return {
            **{name: value for name, value in os.environ.items() if name != VARIABLE},
            "RANK": str(rank),
            "LOCAL_RANK": str(local_rank),
            "WORLD_SIZE": str(world_size),
            "MASTER_ADDR": self.host,
            "MASTER_PORT": str(self.port),
            "LOFTNN_TOKEN": self.token,
        }
