"""A Lightning script gives its one-process results under `Strategy`."""

import lightning
import pytest
import tiny
import torch
import torchmetrics
import transformers as hf
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from ranks import on_ranks
from reference import plan_of
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import loftnn
from loftnn.integrations.lightning import Strategy


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.body = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh())
        self.head, self.scale = nn.Linear(16, 3), nn.Parameter(torch.ones(()))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.seen, self.losses = torchmetrics.SumMetric(), []
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.head(self.body(x)) * self.scale / (1 + self.current_epoch)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x + 0.01 * torch.randn_like(x))
        loss = functional.cross_entropy(logits, y) * (1 + batch_idx / 10)
        self.log("batch accuracy", self.accuracy(logits, y))
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        self.seen.update(len(y))
        self.total += y.sum()
        self.losses.append(loss.item())
        if batch_idx % 2:
            self.log_dict({"odd loss": loss})
        return {"loss": loss, "count": len(self.losses) - batch_idx}

    def on_train_epoch_end(self):
        self.log("seen", self.seen.compute())
        self.seen.reset(), self.losses.clear()

    def validation_step(self, batch, batch_idx):
        self.log("validation", functional.cross_entropy(self(batch[0]), batch[1]).sqrt())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class InParts(Classifier):
    def training_step(self, batch, batch_idx):
        hidden = self.body(batch[0])
        logits = self.head(functional.relu(hidden).view(hidden.size(0), -1)[:, :16] * 2)
        return functional.cross_entropy(logits, batch[1]) + hidden.square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("validation", functional.cross_entropy(self.forward(batch[0]), batch[1]))


class Figures(Callback):
    def __init__(self):
        self.found = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        for name, value in outputs.items():
            self.found[trainer.current_epoch, batch_idx, name] = float(value)

    def on_train_end(self, trainer, module):
        self.found |= {name: float(value) for name, value in trainer.callback_metrics.items()}


def loader(rows, **options):
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(rows))
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8, **options)


def script(kind, strategy, out, resume=None, loaders=None, **options):
    lightning.seed_everything(0, verbose=False)
    module, figures = kind(), Figures()
    training, validation = loaders or (loader(37, shuffle=True), loader(12))
    options = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.3, **options}
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        callbacks=[figures, ModelCheckpoint(out, "{epoch}", "validation", save_top_k=-1)],
        default_root_dir=out,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, training, validation, ckpt_path=resume)
    (best,) = trainer.validate(module, validation, ckpt_path="best", verbose=False)
    return figures.found | {"best": best["validation"]}, module, trainer


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Classifier, InParts])
def test_a_usual_module_fits_validates_and_resumes_as_in_one_process(kind, tmp_path):
    runs = [(None, None), ("epoch=0.ckpt", "ours"), ("epoch=0.ckpt", "plain")]
    expected = [
        script(
            kind,
            "auto",
            tmp_path / f"plain{'-again' * bool(file)}",
            file and tmp_path / "plain" / file,
        )
        for file, _ in runs
    ]
    expected = [(figures, module.state_dict()) for figures, module, _ in expected]

    @on_ranks(3)
    def _(rank):
        tiny.own_machine(tmp_path, rank)
        for (file, source), (figures, weights) in zip(runs, expected, strict=True):
            strategy = Strategy(plan=plan_of(["body.2"], [[1], [2, 1]], 2))
            out, resume = f"ours{f'-from-{source}' * bool(file)}", file and f"{source}/{file}"
            found, module, trainer = script(kind, strategy, out, resume)
            assert found == pytest.approx(figures, rel=1e-4) and len(strategy.plan.stages) == 2
            torch.testing.assert_close(module.state_dict(), weights, rtol=0, atol=1e-4)
        trainer.save_checkpoint("last.ckpt")

    ours, plain = (torch.load(tmp_path / who / "epoch=1.ckpt") for who in ("ours", "plain"))
    for part in (lambda c: c["state_dict"], lambda c: c["optimizer_states"][0]["state"]):
        torch.testing.assert_close(part(ours), part(plain), rtol=0, atol=1e-4)
    assert not kind.load_from_checkpoint(tmp_path / "last.ckpt").head.weight.is_meta
    assert not list((tmp_path / "rank-1").rglob("*.ckpt"))


class Noisy(Classifier):
    def training_step(self, batch, batch_idx):
        noise = torch.randn_like(batch[0])
        return functional.mse_loss(self(batch[0] + noise), noise[:, :3])


class Penalised(Classifier):
    def training_step(self, batch, batch_idx):
        return self(batch[0]).mean() + self.head.weight.square().sum()


class Branching(Classifier):
    def training_step(self, batch, batch_idx):
        hidden = self.body(batch[0])
        return self.head(hidden).mean() if hidden.isfinite().all() else None


class Manual(Classifier):
    automatic_optimization = False


@pytest.mark.slow
def test_a_step_that_would_train_wrongly_is_refused_on_every_rank(tmp_path):
    @on_ranks(2)
    def _(rank):
        for kind, message in [
            (Noisy, "gradients would be wrong"),
            (Penalised, r"parameter of shape \[3, 16\] outside"),
            (Branching, "calls the module 'head' only after"),
            (Manual, "cannot honour automatic_optimization"),
        ]:
            strategy = Strategy(plan=plan_of(["body.2"], [[1], [1]], 2))
            with pytest.raises(loftnn.LoftError, match=message):
                script(kind, strategy, tmp_path, gradient_clip_val=None, accumulate_grad_batches=1)


class Sentiment(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        still = {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0}
        name = "distilbert/distilbert-base-uncased"
        self.model = hf.AutoModelForSequenceClassification.from_pretrained(name, **still).train()
        self.model.distilbert.embeddings.requires_grad_(False)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def training_step(self, batch, batch_idx):
        outputs = self.model(input_ids=batch[0], labels=batch[1])
        self.log("accuracy", self.accuracy(outputs.logits, batch[1]))
        return outputs.loss

    def validation_step(self, batch, batch_idx):
        self.log("validation", self.model(input_ids=batch[0], labels=batch[1]).loss)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


@pytest.mark.hub
@pytest.mark.long
def test_distilbert_gives_its_one_process_losses_on_three_ranks(tmp_path):
    def run(strategy, out, resume=None):
        ids = torch.randint(1000, 9000, (12, 8), generator=torch.Generator().manual_seed(0))
        batches = DataLoader(TensorDataset(ids, ids[:, 0] % 2), 4)
        return script(Sentiment, strategy, out, resume, (batches, batches))[0]

    (expected,) = on_ranks(1)(lambda _: run("auto", tmp_path / "plain"))

    @on_ranks(3)
    def _(rank):
        tiny.own_machine(tmp_path, rank)
        cuts = [f"model.distilbert.transformer.layer.{n}" for n in (2, 4)]
        for resume in (None, "ours/epoch=0.ckpt"):
            found = run(Strategy(plan=plan_of(cuts, [[1], [1], [1]], 2)), "ours", resume)
            assert found == pytest.approx({key: expected[key] for key in found}, rel=1e-4)
            assert (1, 2, "loss") in found


class Contrastive(InParts):
    def training_step(self, batch, batch_idx):
        left, right = self.body(batch[0]).chunk(2, 1)
        loss = functional.cross_entropy(left @ right.T, torch.arange(len(left)))
        self.log("contrast", loss)
        return loss


@pytest.mark.slow
def test_a_step_whose_loss_couples_samples_is_exact(tmp_path):
    expected = script(Contrastive, "auto", tmp_path / "plain")[0]

    @on_ranks(3)
    def _(rank):
        strategy = Strategy(plan=plan_of([2], [[1], [1, 2]], 2))
        assert script(Contrastive, strategy, tmp_path / "ours")[0] == pytest.approx(expected, 1e-4)
