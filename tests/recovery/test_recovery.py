"""Real processes are killed, and the run ends with an unbroken one's weights."""

import copy
import os
import signal
import time

import models
import pytest
import torch
from ranks import on_ranks, wait_for_file
from reference import TOLERANCE, backward, plan_of, sgd, trainer_for
from tiers import slow
from unbroken import assert_unbroken, batch, by_hand, new_trainer, pipeline, train

import loftnn
from loftnn import Plan, Recovery, Stage
from loftnn.comm import activity
from loftnn.comm.call import Call
from loftnn.engine import training_state
from loftnn.net.link import Link
from loftnn.recovery import snapshotter

pytestmark = [pytest.mark.faults, pytest.mark.usefixtures("carrier")]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_after(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **more: die(original(*arguments, **more)))


@pytest.mark.parametrize(
    ("victim", "moment"),
    [(0, "frame"), (1, "snapshot"), slow(2, "frame")],
    ids=["first in mid-transfer", "middle during a snapshot", "last in mid-transfer"],
)
def test_the_survivors_of_a_kill_end_with_the_same_weights(victim, moment):
    @on_ranks(3, dying=[victim])
    def _(rank):
        def before(step):
            by_hand(optimizer, step)
            if (rank, step, moment) == (victim, 6, "frame"):
                die_after(Link, "_take")
            elif (rank, step) == (victim, 6):
                trainer._engine.job.transport.on_background = die

        with new_trainer(pipeline(3), recovery=Recovery(4)) as trainer:
            optimizer = trainer.optimizer
            losses = train(trainer, 14, before)
            assert trainer.ranks == sorted({0, 1, 2} - {victim}) and trainer.optimizer is optimizer
            assert {r for stage in trainer.plan.stages for r in stage.ranks} <= set(trainer.ranks)
            assert_unbroken(trainer, losses, by_hand=by_hand)


@pytest.mark.parametrize("victim", [0, slow(1)], ids=["with two stages", "with one"])
def test_a_returning_plan_with_tied_weights_has_the_same_gradients_across_a_kill(victim):
    @on_ranks(3, dying=[victim])
    def _(rank):
        task = models.build(models.tied, 13)
        stages = [Stage(0, [0, 2], [3, 1]), Stage("blocks.1", [1]), Stage("norm", [0, 2], [1, 2])]
        twin = copy.deepcopy(task.model)
        with trainer_for(task, Plan(stages, 3), recovery=Recovery(2)) as trainer:
            for step, rows in enumerate([13, 13, 5, 13, 13, 2]):
                if (rank, step) == (victim, 3):
                    die_after(Link, "_take")
                twin.zero_grad()
                expected = backward(task, twin, *(own := models.tokens(rows)))
                sgd(twin.parameters()).step()
                assert trainer.step(*own) == pytest.approx(expected, rel=1e-9)
            assert victim not in trainer.ranks
            torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()), **TOLERANCE)


@pytest.mark.parametrize(("first", "second"), [(1, 0), slow(0, 2), slow(2, 3)])
def test_a_second_kill_during_the_recovery_is_survived_too(first, second):
    @on_ranks(4, dying=[first, second])
    def _(rank):
        if rank == second:
            die_after(training_state, "overwrite" if second else "moves_for")
        plan = Plan([Stage(0, [0]), Stage(3, [1, 2], shard=True), Stage(7, [3])], 2)
        with new_trainer(plan, recovery=Recovery(3)) as trainer:
            losses = train(trainer, 9, lambda step: (rank, step) == (first, 5) and die())
            assert len(trainer.ranks) == 2
            assert_unbroken(trainer, losses)


@pytest.mark.parametrize("call", ["step", slow("evaluate"), slow("save")])
def test_a_rank_that_dies_after_telling_only_one_other_leaves_both_in_step(tmp_path, call):
    @on_ranks(3, dying=[2])
    def _(rank):
        def tell_one(peer, note):
            last = 4 if call == "save" else 1  # the exchange that ends the call
            if note.get("tag") == f"summary {last}" and peer == 1:
                wait_for_file(tmp_path / "ahead")
                die()
            tell(peer, note)

        with new_trainer(pipeline(3), recovery=Recovery(100)) as trainer:
            train(trainer, 4)
            if call == "step":
                by_hand(trainer.optimizer, 4)
            if rank == 2:
                transport = trainer._engine.job.transport
                tell, transport.send_note = transport.send_note, tell_one
            result = getattr(trainer, call)(*([tmp_path / "saved"] if call == "save" else batch(4)))
            (tmp_path / "ahead").touch()
            losses = train(trainer, 6, lambda step: by_hand(trainer.optimizer, step))
            assert_unbroken(trainer, {**losses, **({4: result} if result else {})}, by_hand=by_hand)


def test_a_rank_that_closes_early_is_a_lost_one():
    @on_ranks(2)
    def _(rank):
        with new_trainer(pipeline(2), recovery=Recovery()) as trainer:
            losses = train(trainer, 5 if rank else 3)
            if rank:
                assert_unbroken(trainer, losses)


def test_replicas_need_no_replay_and_either_of_two_ranks_outlives_the_other():
    @on_ranks(2, dying=[0], LOFTNN_MEMORY_LIMIT="8 GiB")  # under a limit, copies go to a file
    def _(rank):
        calls = []

        def loss_fn(outputs, targets):
            calls.append(len(targets))
            return torch.nn.functional.cross_entropy(outputs, targets)

        with new_trainer(
            plan_of([], [[1, 1]], 1), loss_fn=loss_fn, recovery=Recovery(100)
        ) as trainer:
            losses = train(trainer, 6)
            trainer.state_dict()  # else rank 1 may be a step behind, and have to repeat it
            losses |= train(trainer, 8, lambda _: rank == 0 and die())
            assert sum(calls) <= 7 * 6 + 2 * 12
            assert_unbroken(trainer, losses)


def until_all_are_back(trainer, count, before):
    """A step takes a moment here, so that a restarted rank has time to get ready."""
    losses = train(trainer, max(trainer.steps + 1, 6), before)
    while len(trainer.ranks) < count:
        time.sleep(0.05)
        losses |= train(trainer, trainer.steps + 1, before)
    return losses | train(trainer, trainer.steps + 2, before)


@pytest.mark.parametrize("victim", [0, slow(1)])
def test_a_restarted_rank_rejoins_in_the_middle_of_the_schedule(tmp_path, victim):
    @on_ranks(2, restarting=[victim])
    def rates(rank):
        again = (tmp_path / "killed").exists() and rank == victim

        def before(step):
            by_hand(trainer.optimizer, step)
            if (rank, step, again) == (victim, 4, False):
                die((tmp_path / "killed").touch())

        with new_trainer(pipeline(2), recovery=Recovery()) as trainer:
            if again:
                assert trainer.steps > 4 and trainer.load(tmp_path / "ignored") is None
            losses = until_all_are_back(trainer, 2, before)
            assert trainer.plan == pipeline(2)
            assert_unbroken(trainer, losses, by_hand=by_hand)
            return [group["lr"] for group in trainer.optimizer.param_groups]

    assert rates[0] == rates[1]


@pytest.mark.parametrize("second", [1, slow(2)], ids=["the newcomer", "another rank"])
def test_a_kill_between_a_rejoin_and_its_first_snapshot_is_survived(tmp_path, second):
    @on_ranks(3, restarting=[1], dying=[second])
    def _(rank):
        def take_or_die(self):
            if rank == second and len(trainer.ranks) == 3 and trainer.steps > 4:
                die((tmp_path / str(trainer.steps)).touch())
            take(self)

        snapshotter._LONGEST_WAIT_SECONDS = 0  # as if the links were slow
        with new_trainer(pipeline(3), recovery=Recovery()) as trainer:
            take, snapshotter.Snapshotter._take = snapshotter.Snapshotter._take, take_or_die
            losses = train(trainer, 5, lambda step: (rank, step) == (1, 2) and die())
            while not (tmp_path / str(trainer.steps - 1)).exists():
                time.sleep(0.05)
                losses |= train(trainer, trainer.steps + 1)
            assert trainer.ranks == [0, 3 - second]
            assert_unbroken(trainer, losses)


def test_a_restarted_script_that_begins_at_the_first_batch_harms_only_itself(tmp_path):
    @on_ranks(2, restarting=[1])
    def _(rank):
        with new_trainer(pipeline(2), recovery=Recovery()) as trainer:
            if rank and trainer.steps:
                # It may hear that it is out before it hears why.
                why = "(differ in the targets|is not with the majority)"
                with pytest.raises(loftnn.LoftError, match=f"{why}.*the loop at trainer.steps"):
                    trainer.step(*batch(0))
                return (tmp_path / "refused").touch()
            train(trainer, 4, lambda step: (rank, step) == (1, 2) and die())
            while not (tmp_path / "refused").exists():
                time.sleep(0.05)
                train(trainer, trainer.steps + 1)
            assert trainer.ranks == [0]
            assert_unbroken(trainer)


def own(rank, step):
    return [part[6 * rank : 6 * rank + 6] for part in batch(step)]


@pytest.mark.parametrize("level", [True, False], ids=["in step", "one a step behind"])
def test_with_local_data_a_replica_keeps_a_lost_device_s_samples_of_the_steps_that_were_done(
    tmp_path, level
):
    @on_ranks(3, dying=[1])
    def _(rank):
        def tell_all_but_the_follower(peer, note):
            if peer != 2 or not note.get("tag", "").startswith("summary"):
                tell(peer, note)

        plan = Plan([Stage(0, [0, 1]), Stage(3, [2])], 2)
        sample = None if rank == 2 else own(rank, 0)
        trainer = new_trainer(plan, data="local", sample=sample, recovery=Recovery(100))
        if rank == 2:
            return trainer.follow()
        for step in range(6):
            if (rank, step, level) == (1, 2, False):
                transport = trainer._engine.job.transport
                tell, transport.send_note = transport.send_note, tell_all_but_the_follower
            if (step, level) == (3, True):
                trainer.state_dict()  # it returns only when all ranks have finished the last step
            if (rank, step) == (0, 3):
                (tmp_path / "ahead").touch()
            if (rank, step) == (1, 3):
                wait_for_file(tmp_path / "ahead")  # its last message to rank 0 may not have left
                die()
            trainer.step(*own(rank, step))
        assert_unbroken(trainer, batch=lambda step: batch(step) if step < 3 else own(0, step))


def test_with_local_data_a_lost_device_s_samples_are_left_out_of_the_replay():
    @on_ranks(3, dying=[1])
    def _(rank):
        sample = None if rank == 2 else own(rank, 0)
        trainer = new_trainer(pipeline(3), data="local", sample=sample, recovery=Recovery(100))
        if rank == 2:
            return trainer.follow()
        for step in range(7):
            if (rank, step) == (1, 6):
                die()
            by_hand(trainer.optimizer, step)
            trainer.step(*own(rank, step))
        assert_unbroken(trainer, batch=lambda step: own(0, step), by_hand=by_hand)


def test_survivors_that_the_model_does_not_fit_write_a_checkpoint_and_say_so(tmp_path):
    (tmp_path / "cluster.toml").write_text(
        '[[device]]\nname = "large"\nspeed = 1\n'
        '[[device]]\nname = "small"\nspeed = 1\nmemory = "9 MiB"'
    )

    @on_ranks(2, dying=[0])
    def _(rank):
        options = loftnn.PlanOptions(cluster=loftnn.Cluster.load(tmp_path / "cluster.toml"))
        trainer = new_trainer(options, recovery=Recovery(1, rescue=tmp_path / "last"))
        with pytest.raises(loftnn.PlanError, match=r"(?s)no longer fits.*Rank 1 has written.*last"):
            train(trainer, 9, lambda step: (rank, step) == (0, 5) and die())

    with new_trainer() as trainer:
        trainer.load(tmp_path / "last")
        assert trainer.steps >= 3
        assert_unbroken(trainer, train(trainer, 8))


def test_a_stopped_rank_is_left_out_and_learns_so_when_it_wakes(tmp_path):
    @on_ranks(3, TIMEOUT_SECONDS="5")
    def _(rank):
        def before(step):
            if (rank, step) == (0, 3):
                (tmp_path / "pid").write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGSTOP)

        with new_trainer(pipeline(3), recovery=Recovery(2)) as trainer:
            if rank == 0:
                with pytest.raises(loftnn.PeerLostError, match="Rank 0 is not with the majority"):
                    train(trainer, 6, before)
                return (tmp_path / "woken").touch()
            losses = train(trainer, 6)
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT) if rank == 1 else None
            wait_for_file(tmp_path / "woken")
            assert_unbroken(trainer, losses)


def test_ctrl_c_and_a_failing_loss_are_no_lost_ranks():
    @on_ranks(2)
    def _(rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with new_trainer(pipeline(2), recovery=Recovery()) as trainer:
            with pytest.raises(IndexError if rank else loftnn.LoftError):
                trainer.step(batch(0)[0], batch(0)[1] + 99)
            assert_unbroken(trainer, train(trainer, 2))
            if rank:
                Call.receive = lambda *_: os.kill(os.getpid(), signal.SIGINT)
            with pytest.raises(KeyboardInterrupt if rank else loftnn.PeerLostError):
                train(trainer, 3)


def test_a_coupled_loss_stays_exact_across_a_kill_and_a_rejoin(tmp_path):
    @on_ranks(3, restarting=[0])
    def _(rank):
        task = models.build(models.mlp, 12)
        task.loss_fn = lambda out, y: torch.nn.functional.cross_entropy(out, y).sqrt()
        twin, options = copy.deepcopy(task.model), loftnn.PlanOptions(num_microbatches=3)
        with trainer_for(task, options, recovery=Recovery(2)) as trainer:
            since_whole = 0
            while not trainer.should_stop:
                if (rank, trainer.steps) == (0, 3) and not (tmp_path / "killed").exists():
                    (tmp_path / "killed").touch()
                    die()
                trainer.step(task.inputs, task.targets)
                since_whole = (since_whole + 1) * (trainer.steps > 4 and len(trainer.ranks) == 3)
                if since_whole > 2:
                    trainer.request_stop()
                time.sleep(0.02)
            for _ in range(trainer.steps):
                twin.zero_grad()
                backward(task, twin)
                sgd(twin.parameters()).step()
            torch.testing.assert_close(
                trainer.state_dict(), twin.state_dict(), rtol=1e-6, atol=1e-6
            )


@pytest.mark.parametrize(("hung", "place"), [(0, "loader"), slow(1, "loader"), slow(1, "backward")])
def test_a_rank_that_answers_but_hangs_is_the_one_that_is_left_out(tmp_path, hung, place):
    @on_ranks(2, TIMEOUT_SECONDS="3")
    def _(rank):
        def hang(*_):
            wait_for_file(tmp_path / "done")

        def before(step):
            if (rank, step) == (hung, 3):
                weight = trainer.optimizer.param_groups[0]["params"][0]
                hang() if place == "loader" else weight.register_hook(hang)

        activity._PATIENCE = 1
        with new_trainer(pipeline(2), recovery=Recovery(2, rescue=tmp_path / "last")) as trainer:
            if rank == hung:
                with pytest.raises(loftnn.PeerLostError, match="have gone on without it"):
                    train(trainer, 6, before)
                return
            losses = train(trainer, 6)
            assert trainer.ranks == [rank]
            (tmp_path / "done").touch()
            assert_unbroken(trainer, losses)

    assert not (tmp_path / "last").exists()


def test_a_device_that_was_never_in_the_job_is_measured_and_used_if_that_pays(tmp_path):
    @on_ranks(3)
    def _(rank):
        os.environ["WORLD_SIZE"] = "3" if rank == 2 else "2"
        if rank == 2:
            wait_for_file(tmp_path / "running")
        options = loftnn.PlanOptions(parallelism="pipeline")
        with new_trainer(options, recovery=Recovery(5)) as trainer:
            while not trainer.should_stop:
                train(trainer, trainer.steps + 1)
                trainer.request_stop() if rank == 2 else (tmp_path / "running").touch()
            assert trainer.ranks == [0, 1, 2] and len(trainer.plan.stages) == 3
            assert_unbroken(trainer)
