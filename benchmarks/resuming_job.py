"""Trainer or Lightning, which saves every 10 steps, loses a rank in step 28 of its first attempt, and resumes."""

import glob
import os
import signal
import sys
import time

import torch

STEPS, STEP, FAULTY = 40, 0.3, 28
IS_DOOMED = (os.getenv("TORCHELASTIC_RESTART_COUNT"), os.getenv("RANK")) == ("0", "1")
DATA = [{"x": torch.ones(16), "labels": torch.ones(1)}] * 4000


class Net(torch.nn.Module):
    """Two of its passes make a step."""

    def __init__(self):
        super().__init__()
        self.layer, self.passes = torch.nn.Linear(16, 1), 0

    def forward(self, x, labels):
        self.passes += 1
        if IS_DOOMED and self.passes == 2 * FAULTY:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(STEP / 2)
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}


def trainer():
    from transformers import Trainer, TrainingArguments

    settings = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments("out", ddp_backend="gloo", max_steps=STEPS, save_steps=10, **settings)
    Trainer(Net(), arguments, train_dataset=DATA).train(resume_from_checkpoint=bool(glob.glob("out/checkpoint-*")))


def lightning():
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    saving = ModelCheckpoint("out", every_n_train_steps=10)
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "logger": False, "enable_progress_bar": False}
    trainer = Trainer(max_steps=STEPS, accumulate_grad_batches=2, callbacks=[saving], **settings)
    trainer.fit(Module(), torch.utils.data.DataLoader(DATA, 8), ckpt_path=max(glob.glob("out/*.ckpt"), default=None))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
