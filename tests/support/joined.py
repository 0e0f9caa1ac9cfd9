"""A script for `host` and `join`. It trains until the file that it is given exists."""

import sys
from pathlib import Path

from unbroken import assert_unbroken, batch, new_trainer, pipeline

from loftnn import Recovery

with new_trainer(pipeline(2), recovery=Recovery(5)) as trainer:
    shown = None
    while not trainer.should_stop:
        trainer.step(*batch(trainer.steps))
        if shown != (shown := trainer.ranks):
            print(f"With {shown}", flush=True)
        if Path(sys.argv[1]).exists():
            trainer.request_stop()
    assert_unbroken(trainer)
    print("The weights are right")
