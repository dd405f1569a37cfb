"""Under DDP, Lightning starts the other rank itself, and the first model is made before there is a process group."""

import sys

import lightning
import torch
from common import RESUMES, Recommender, compare, examples, placed, seed, weights
from torch.utils.data import DataLoader

DEVICES = int(sys.argv[2])
CASES = {
    "clipping by norm": {"gradient_clip_val": 0.5, "accumulate_grad_batches": 3},
    "clipping by value": {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value", "accumulate_grad_batches": 2},
    "bf16": {"precision": "bf16-mixed", "gradient_clip_val": 0.5},
}


class Module(lightning.LightningModule):
    def __init__(self, way, case):
        super().__init__()
        self.model = placed(Recommender(), way, case)

    def training_step(self, batch, index):
        return self.model(batch)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def train(case, way):
    seed()
    before = weights(Recommender())
    seed()
    module, path = Module(way, case), f"{case} {way}.ckpt"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=DEVICES,
        strategy="ddp" if DEVICES > 1 else "auto",
        max_epochs=1 + RESUMES,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **CASES[case],
    )
    trainer.fit(module, DataLoader(examples(64), batch_size=4), ckpt_path=path if RESUMES else None)
    trainer.save_checkpoint(path)
    loaded = Module.load_from_checkpoint(path, way=way, case=f"{case}, loaded")
    torch.testing.assert_close(weights(loaded), weights(module), rtol=0, atol=0)
    return before, weights(module.model)


for case in CASES:
    # The first is offloaded, so that under DDP it is made before the process group.
    results = {way: train(case, way) for way in ("auto", "server", "local")}
    compare(results.get, case, tolerance=2e-3 if case == "bf16" else 1e-5)
