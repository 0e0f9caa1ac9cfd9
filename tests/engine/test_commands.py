"""A new call on all ranks is one command, and new work between steps is one hook."""

from dataclasses import dataclass

from ranks import on_ranks
from unbroken import batch, new_trainer, pipeline, train

from loftnn import Recovery
from loftnn.engine.engine import Command
from loftnn.engine.hooks import StepHook


def test_a_follower_runs_a_new_command_with_its_fields():
    @on_ranks(2)
    def results(rank):
        @dataclass(frozen=True)
        class Scale(Command):
            name, read_only = "scale", True
            factors: tuple

            def run(self, engine):
                with engine.job.call("scaling") as call:
                    return call.exchange(self.factors[call.rank] * engine.progress.steps)

        sample = None if rank else batch(0)
        with new_trainer(pipeline(2), data="local", sample=sample, recovery=Recovery()) as trainer:
            if rank:
                trainer.follow()
                return trainer._engine.job.membership.inviting  # a restarted rank, to a closed job
            train(trainer, 2)
            return trainer._runner.run(Scale((3, 5)))

    assert results == [[6, 10], False]


def test_a_hook_gets_the_status_of_every_rank_from_the_step_before():
    @on_ranks(2)
    def heard(rank):
        class Counting(StepHook):
            rows, heard = 0, ()

            def status(self):
                return self.rows + rank

            def before_step(self, statuses):
                self.heard += (statuses and list(statuses),)

            def after_step(self, rows, seconds):
                self.rows += rows

        with new_trainer(pipeline(2)) as trainer:
            trainer._engine.hooks.append(hook := Counting())
            train(trainer, 2)
            trainer.evaluate(*batch(0))
            train(trainer, 3)
        return hook.heard

    assert heard == [(None, [0, 1], [12, 13])] * 2
