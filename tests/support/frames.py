"""Causing a fault in mid-transfer."""

from loftnn.net.link import Link


def at_next_frame(action):
    take = Link._take

    def once(*arguments):
        Link._take = take
        take(*arguments)
        action()

    Link._take = once
