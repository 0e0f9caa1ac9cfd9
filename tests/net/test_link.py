"""A link by itself, over real Gloo groups."""

import functools
import queue
import threading
import time

import torch

from loftnn.net.link import Link, Stamp


def test_a_link_goes_on_after_a_late_receipt_for_what_it_is_sending_again():
    notes, receipts, arrived, ends = queue.Queue(), [], queue.Queue(), []

    def tell(side, note):
        receipts.append(note) if "acknowledged" in note else notes.put((1 - side, note))

    def relay():
        for side, note in iter(notes.get, None):
            ends[side].hear(note)

    for side in range(2):
        callbacks = (lambda _, message: arrived.put(message), lambda: None, arrived.put)
        ends.append(Link(side, "127.0.0.1", 20, False, functools.partial(tell, side), *callbacks))
    threading.Thread(target=relay, daemon=True).start()
    sender, first, second = ends[0], torch.zeros(32 << 20, dtype=torch.uint8), torch.ones(9).byte()
    try:
        for _ in range(2):
            sender.send(Stamp(1, 1), first)
            assert len(arrived.get(timeout=20)) == len(first)
        ends[1].acknowledge()
        sender.reconnect()
        while sender._group is None:
            time.sleep(0.001)
        sender.hear(receipts[-1])
        sender.send(Stamp(1, 1), second)
        assert torch.equal(arrived.get(timeout=20), second)
    finally:
        notes.put(None)
        for end in ends:
            end.close()
