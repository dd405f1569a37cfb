"""Ctrl-C at random moments of the manual's training loop."""

import pytest
from support.servers import run_python

LOOP = """
import faulthandler, io, os, queue, random, signal, threading, time
import torch
import lossd.client.torch as remote
from lossd.client import Normal, connect

address, run, interrupts = sys.argv[1], sys.argv[2], int(sys.argv[3])
torch.set_num_threads(1)
torch.manual_seed(0)
rng, client = random.Random(0), connect(address, run=run, timeout=30)
history, target = torch.randint(1000, (32, 5)), torch.randint(1000, (32,))

class Job:
    def __init__(self, client, initial=None):
        self.client, self.items = client, remote.Parameter("items", initial, client=client)
        self.body = torch.nn.Linear(16, 16)
        self.optimizer = remote.Optimizer(torch.optim.AdamW(self.body.parameters(), lr=0.01), [self.items])

    def step(self):
        hidden = self.body(remote.embedding_bag(history, self.items))
        remote.linear_cross_entropy(hidden, self.items, target).backward()
        self.optimizer.clip_grad_norm_(1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self):
        self.files = [io.BytesIO(), io.BytesIO()]
        for file, each in zip(self.files, [self.body, self.optimizer]):
            torch.save(each.state_dict(), file)
        self.save_remote()
        self.saved = self.values()

    def save_remote(self):
        self.client.save("last")

    def load_remote(self):
        self.client.load("last")

    def values(self):
        return [self.items.get(), list(self.body.parameters())[-2].detach().clone()]

    def resume(self, job):
        for file, each in zip(job.files, [self.body, self.optimizer]):
            each.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.testing.assert_close(self.values(), job.saved, rtol=0, atol=0)
        local_steps = {int(state["step"]) for state in self.optimizer.state.values()}
        assert local_steps == {self.items.handle.steps}, (local_steps, self.items.handle)

class StockJob(Job):
    # It saves by state dicts alone.

    def __init__(self, client, initial=None):
        self.body = torch.nn.Sequential(torch.nn.EmbeddingBag(1000, 16), torch.nn.Linear(16, 16))
        self.items = remote.offload(self.body, exists="replace", client=client)[0].weight
        self.optimizer = torch.optim.AdamW(self.body.parameters(), lr=0.01)

    def step(self):
        self.optimizer.zero_grad()
        remote.linear_cross_entropy(self.body(history), self.items, target).backward()
        torch.nn.utils.clip_grad_norm_(self.body.parameters(), 1.0)
        self.optimizer.step()

    def save_remote(self):
        pass

    load_remote = save_remote

Job = StockJob if sys.argv[4] == "stock" else Job

def save_and_exit(number, frame):
    job.save()
    sys.exit()

def send_signals():
    for number, delay in iter(orders.get, None):
        time.sleep(delay)
        os.kill(os.getpid(), number)

orders = queue.SimpleQueue()
threading.Thread(target=send_signals, daemon=True).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, save_and_exit)
job = Job(client, Normal((1000, 16), std=0.1))
job.step()
began = time.monotonic()
job.step()
step_seconds = time.monotonic() - began

for count in range(interrupts):
    faulthandler.dump_traceback_later(40, exit=True)
    try:
        orders.put((signal.SIGINT if count % 4 else signal.SIGTERM, rng.uniform(0, 2 * step_seconds)))
        while True:
            job.step()
    except KeyboardInterrupt:
        job.save()
    except SystemExit:
        pass
    torch.set_grad_enabled(True)  # an interrupt in one of PyTorch's own no_grad blocks can leave it off
    if count % 2:  # the loop goes on as it is, as in a notebook
        job.step()
    job.load_remote()
    old, job = job, Job(client)
    job.resume(old)
faulthandler.cancel_dump_traceback_later()
print(job.items.handle.steps)
client.close()
"""


@pytest.mark.parametrize("optimizer", ["remote", "stock"])
@pytest.mark.parametrize("interrupts", [25, pytest.param(250, marks=pytest.mark.long)])
def test_both_sides_have_stepped_or_neither_so_every_checkpoint_resumes(server, run, interrupts, optimizer):
    """A quarter of the signals go to a handler that saves, as one for preemption does."""
    assert int(run_python(LOOP, server.address, run, interrupts, optimizer)) > 2
