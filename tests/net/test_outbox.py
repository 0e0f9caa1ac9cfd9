"""The numbering of frames, without I/O."""

from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from loftnn.net.outbox import WINDOW_BYTES, Outbox

LARGEST = WINDOW_BYTES // 3


@given(st.lists(st.integers(1, LARGEST) | st.sampled_from(["deliver", "receipt", "cut"])))
def test_each_frame_arrives_once_and_in_order_and_the_window_holds(history):
    outbox, sizes, on_the_way, receipts, arrived = Outbox(), [], deque(), deque(), []

    def act(what):
        if what == "deliver" and on_the_way:
            number, frame = on_the_way.popleft()
            assert number <= len(arrived)
            arrived.extend([frame] * (number == len(arrived)))
            receipts.append(len(arrived))
        elif what == "receipt" and receipts:  # also those from before a cut
            list(outbox.acknowledge(receipts.popleft()))
        elif what == "cut":
            on_the_way.clear()
            outbox.rewind()
        elif isinstance(what, int):
            outbox.put(len(sizes), what)
            sizes.append(what)
        on_the_way.extend(outbox.due())
        lacking = {number for number, _ in on_the_way if number >= outbox.acknowledged}
        assert sum(sizes[number] for number in lacking) < WINDOW_BYTES + LARGEST
        assert outbox.unacknowledged_bytes == sum(sizes[outbox.acknowledged :])

    for what in history:
        act(what)
    while on_the_way or receipts:
        act("deliver"), act("receipt")
    assert arrived == list(range(len(sizes))) and outbox.unacknowledged_bytes == 0
