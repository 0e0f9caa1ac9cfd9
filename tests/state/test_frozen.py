"""Frozen weights travel once, for checkpoints and for snapshots."""

import os
import shutil
import signal

import pytest
import tiny
import torch
from ranks import on_ranks
from reference import plan_of
from safetensors.torch import save_file
from torch import nn

import loftnn

FROZEN_BYTES = 256 * 256 * 8  # of the second stage


def new_model():
    torch.manual_seed(0)
    sizes = [(6, 256), (256, 256), (256, 256), (256, 2)]
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes)).double()
    model[1:3].requires_grad_(False)
    return model


def new_trainer(model, **options):
    torch.manual_seed(1)
    batch = torch.randn(4, 6).double(), torch.randint(2, (4,))
    trainer = loftnn.Trainer(
        model,
        nn.functional.cross_entropy,
        lambda named: torch.optim.AdamW(named),
        sample=batch,
        plan=plan_of([2], [[1], [1]], 2),
        scheduler=lambda built: torch.optim.lr_scheduler.ExponentialLR(built, 0.9),
        **options,
    )
    return trainer, batch


def test_checkpoints_send_a_frozen_weight_only_if_the_other_side_lacks_it(tmp_path):
    @on_ranks(2)
    def sent(rank):
        (trainer, batch), taken, counts = (
            new_trainer(model := new_model()),
            tiny.count_sent_bytes(),
            [],
        )

        def count(call, name):
            trainer.step(*batch), taken()
            call(tmp_path / name)
            counts.append(taken() > FROZEN_BYTES)

        for name in ("first", "first", "second"):
            count(trainer.save, name)
        state = trainer.state_dict()
        count(trainer.load, "second")
        model[2].weight.data[0, 0] += 1
        count(trainer.save, "first")
        count(trainer.load, "second")
        torch.testing.assert_close(trainer.state_dict(), state, rtol=0, atol=0)
        torch.testing.assert_close(loftnn.read_weights(tmp_path / "second"), state, rtol=0, atol=0)
        assert (
            loftnn.read_weights(tmp_path / "first")["2.weight"][0, 0] == state["2.weight"][0, 0] + 1
        )
        return counts

    assert sent == [[False] * 5 + [True], [True, False, False, False, True, False]]


def test_the_first_checkpoint_takes_frozen_weights_from_the_pretrained_files(tmp_path):
    save_file(new_model().state_dict(), tmp_path / "model.safetensors")

    @on_ranks(2)
    def _(rank):
        trainer, batch = new_trainer(new_model().to("meta"), weights=tmp_path)
        trainer.step(*batch)
        taken = tiny.count_sent_bytes()
        trainer.save(tmp_path / "first")
        assert taken() < FROZEN_BYTES
        if not rank:
            shutil.rmtree(tmp_path / "first"), (tmp_path / "model.safetensors").unlink()
        trainer.save(tmp_path / "run")
        torch.testing.assert_close(loftnn.read_weights(tmp_path / "run"), trainer.state_dict())


@pytest.mark.faults
def test_snapshots_send_a_frozen_weight_again_only_after_a_change():
    @on_ranks(2, dying=[1])
    def _(rank):
        trainer, batch = new_trainer(model := new_model(), recovery=loftnn.Recovery(1))
        twin, taken = new_model(), tiny.count_sent_bytes()
        optimizer = torch.optim.AdamW(twin.parameters())
        for step in range(9):
            if step == 4:
                assert taken() < FROZEN_BYTES
                model[2].weight.data[0, 0] += 1
                twin[2].weight.data[0, 0] += 1
            if (step, rank) == (8, 1):
                assert FROZEN_BYTES < taken() < 2 * FROZEN_BYTES
                os.kill(os.getpid(), signal.SIGKILL)
            trainer.step(*batch)
            optimizer.zero_grad()
            nn.functional.cross_entropy(twin(batch[0]), batch[1]).backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.9
        assert trainer.ranks == [0]
        torch.testing.assert_close(trainer.state_dict(), dict(twin.state_dict()))


@pytest.mark.faults
@pytest.mark.parametrize("is_same", [True, False], ids=["the same", "another"])
def test_a_rank_that_rejoins_gets_a_frozen_weight_only_if_its_own_differs(tmp_path, is_same):
    @on_ranks(2, restarting=[1])
    def sent(rank):
        model, taken = new_model(), tiny.count_sent_bytes()
        if (is_back := bool(rank) and (tmp_path / "died").exists()) and not is_same:
            model[2].weight.data[0, 0] += 1
        trainer, batch = new_trainer(model, recovery=loftnn.Recovery(1))
        while not trainer.should_stop:
            if trainer.steps == 2 and not is_back:
                taken(), (tmp_path / "died").touch()
                rank and os.kill(os.getpid(), signal.SIGKILL)
            trainer.step(*batch)
            is_back and trainer.request_stop()
        found = taken()
        assert torch.equal(trainer.state_dict()["2.weight"], new_model()[2].weight)
        return found

    # It also gets a copy of the first stage's, to keep.
    assert (sent[0] > 2 * FROZEN_BYTES) != is_same and sent[1] < FROZEN_BYTES
