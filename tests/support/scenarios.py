"""What each device runs under `play`: python scenarios.py NAME FOLDER."""

import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import unbroken
from frames import at_next_frame
from unbroken import assert_unbroken, batch, new_trainer, pipeline, train

import loftnn
from loftnn import Recovery, Sites
from loftnn.net.link import Link
from loftnn.sites.merger import SiteMerger

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[2])


def inflict(*faults):
    Path(os.environ["LOFTNN_FAULTS"]).write_text("".join(f"{fault}\n" for fault in faults))


def cut_until_missed(job, cut, peer):
    """In mid-transfer, and until this rank has said that it waits."""

    def mend():
        while peer not in job.transport._missed:
            time.sleep(0.05)
        inflict(f"mend {RANK} {peer}", f"mend {third} {RANK}")

    third = 3 - RANK - peer  # with a token it would forward for the two
    cuts = [cut, f"cut {third} {RANK}"] if job.is_secured else [cut]
    at_next_frame(lambda: (inflict(*cuts), threading.Thread(target=mend).start()))


def outages():
    with new_trainer(pipeline(3)) as trainer:
        cuts = {(1, 2): ("cut 1 2", 2), (2, 4): ("cut 2 to 1", 1), (0, 6): ("cut 1 to 0", 1)}
        losses = train(
            trainer,
            9,
            lambda s: (RANK, s) in cuts and cut_until_missed(trainer._engine.job, *cuts[RANK, s]),
        )
        assert_unbroken(trainer, losses)

    model, (inputs, targets) = unbroken.new_model(), batch(0, 60_000)  # of many frames
    config = loftnn.PipelineConfiguration([3, 5], 2, inputs[:4], torch.nn.functional.cross_entropy)
    net = loftnn.PipelineParallel(model, loftnn.ProcessConfiguration.from_env(), config)
    if RANK == 1:
        cut_until_missed(net._model.job, "cut 0 1", 0)
    net(inputs, targets)
    twin = unbroken.new_model()
    config.loss_fn(twin(inputs), targets).backward()
    for name, parameter in net.named_parameters():
        torch.testing.assert_close(parameter.grad, twin.get_parameter(name).grad)


def partition():
    """Two against two. Then one of the first two loses its link to the other."""
    cuts = {4: [f"cut {a} {b}" for a in (0, 3) for b in (1, 2)], 7: ["cut 3 to 0"]}

    def before(step):
        if RANK == 0 and step in cuts:
            inflict(*cuts[step])

    with new_trainer(pipeline(4), recovery=Recovery(3, rescue=FOLDER / "run")) as trainer:
        if RANK:
            with pytest.raises(loftnn.PeerLostError, match=f"Rank {RANK} is not with the majority"):
                train(trainer, 10**6)
            assert (trainer.steps >= 7) == (RANK == 3)
            assert (FOLDER / "run" / f"cut-off-rank-{RANK}").is_dir() == (RANK != 2)
        else:
            losses = {}
            while len(trainer.ranks) > 1:
                losses |= train(trainer, trainer.steps + 1, before)
            assert_unbroken(trainer, losses)


def wide_trainer(count, **options):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(6, 1000), torch.nn.Tanh(), torch.nn.Linear(1000, 1000)]
    model = torch.nn.Sequential(*layers, torch.nn.Linear(1000, 5)).double()
    return new_trainer(model=model, sites=Sites([[rank] for rank in range(count)], 3), **options)


def train_until(trainer, done):
    while not done():
        trainer.step(*batch(7 * trainer.steps + RANK))
        time.sleep(0.01)


def clock(trainer):
    return trainer._engine.hook(SiteMerger).sync.outer_optimizer.clock


def in_contact(trainer, site):
    neighbour = trainer._engine.job.peers.neighbours.get(site)
    return bool(neighbour and neighbour.in_contact)


def flag(name):
    return (FOLDER / name).exists


def write_down(trainer):
    torch.save([trainer.state_dict(), clock(trainer)], FOLDER / f"{RANK}.pt")
    (FOLDER / f"steps-{RANK}").write_text(str(trainer.steps))


def windows():
    """The first closes in mid-transfer. After the second, site 1 restarts from a checkpoint."""
    with wide_trainer(2) as trainer:
        if RANK == 0:
            train_until(trainer, lambda: trainer.steps > 5)  # before any contact
            frames, take, was_cut = [], Link._take, threading.Event()

            def counted(link, slot, header):
                take(link, slot, header)
                frames.append(link._frames_received)
                if len(frames) == 4:
                    inflict("cut 0 1")
                    was_cut.set()

            Link._take = counted
            inflict("mend 0 1")
            train_until(trainer, lambda: was_cut.is_set() and not in_contact(trainer, 1))
            assert clock(trainer)[1] == 0
            inflict("mend 0 1")
            train_until(trainer, lambda: clock(trainer)[1])
            assert len(frames) - len(set(frames)) < 4  # it went on, and did not start again
            train_until(trainer, flag("restarted"))
            inflict("mend 0 1")
        elif not flag("site-1")():
            train_until(trainer, lambda: clock(trainer)[0])
            trainer.save(FOLDER)
            saved = clock(trainer)[0]
            train_until(trainer, lambda: clock(trainer)[0] > saved)
            inflict("cut 0 1", "restart 1")
            time.sleep(100)
        else:
            trainer.load(FOLDER)
            train_until(trainer, lambda first=trainer.steps: trainer.steps > first + 300)
            (FOLDER / "restarted").touch()
        assert trainer.merge(100)
        write_down(trainer)


def chain():
    """Site 2 sees the others in turn, and they never see each other."""
    with new_trainer(sites=Sites([[0], [1], [2]], 3)) as trainer:
        if RANK == 2:
            for site in (0, 1, 0):
                inflict(f"mend 2 {site}")
                known = clock(trainer)[site]
                train_until(trainer, lambda known=known, s=site: clock(trainer)[s] > known)
                inflict(f"cut 2 {site}")
                train_until(trainer, lambda site=site: not in_contact(trainer, site))
            (FOLDER / "done").touch()
            inflict("mend 2 0", "mend 2 1")
            train_until(trainer, lambda: in_contact(trainer, 0) and in_contact(trainer, 1))
            (FOLDER / "last").touch()
        else:
            train_until(trainer, flag("done"))
            assert clock(trainer)[1 - RANK] > 0
            train_until(trainer, lambda: flag("last")() and in_contact(trainer, 2))
        assert trainer.merge() == (RANK == 2)
        write_down(trainer)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
