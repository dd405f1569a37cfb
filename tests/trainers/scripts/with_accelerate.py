import torch
from accelerate import Accelerator
from common import RESUMES, Recommender, compare, examples, placed, seed, weights
from torch.utils.data import DataLoader


def train(way):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    seed()
    plain = placed(Recommender(), way)
    before, optimizer = weights(plain), torch.optim.Adagrad(plain.parameters(), lr=0.1, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    model, optimizer, scheduler, batches = accelerator.prepare(
        plain, optimizer, scheduler, DataLoader(examples(48, RESUMES), batch_size=4)
    )
    if RESUMES:
        accelerator.load_state(way)
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    accelerator.save_state(way)
    accelerator.wait_for_everyone()
    return before, weights(plain)


compare(train)
Accelerator(cpu=True).end_training()
