"""Train a small convolutional net on scikit-learn's digits, with every layer and the loss computed by lossd.

The same net trains beside it in plain PyTorch, and the two must agree at every step.
Needs the extra `examples`. It uses the server at LOSSD_ADDRESS, or starts a private one.
"""

import math

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import lossd.client.torch as remote

EPOCHS, BATCH, HELD_OUT = 6, 50, 297
FILTERS = {
    "first": (16, 1, 3, 3),
    "depthwise": (16, 1, 3, 3),
    "channels_last": (3, 3, 16, 1),
    "grouped": (2, 8, 16, 3, 3),
    "head": (2, 2, 32, 10),
}


def served_net(images, weights):
    """Between the ops there are only changes of layout."""
    x = remote.call("pad", input=images, before=[0, 0, 1, 1], mode="reflect")
    x = remote.call("conv2d_nchw", input=x, weight=weights["first"])
    x = remote.call("relu", input=x)
    x = remote.call("depthwise_conv2d_nchw", input=x, weight=weights["depthwise"], padding=1)
    x = remote.call("leaky_relu", input=x, alpha=0.1)

    # A convolution between the two block ops is a dilated one.
    x = remote.call("space_to_batch_nd", input=x.permute(0, 2, 3, 1), block_shape=[2, 2])
    x = remote.call("depthwise_conv2d_nhwc", input=x, weight=weights["channels_last"], padding=1)
    x = remote.call("batch_to_space_nd", input=x, block_shape=[2, 2]).permute(0, 3, 1, 2)

    x = remote.call("group_conv2d_ngchw", input=x.unflatten(1, (2, 8)), weight=weights["grouped"], stride=3)
    x = remote.call("prelu", input=x.flatten(1, 2), slope=weights["slope"])
    return remote.call("conv2d_hwcn", input=x.permute(2, 3, 1, 0), weight=weights["head"])[0, 0].T


def local_net(images, weights):
    x = F.relu(F.conv2d(F.pad(images, (1, 1, 1, 1), "reflect"), weights["first"]))
    x = F.leaky_relu(F.conv2d(x, weights["depthwise"], padding=1, groups=16), 0.1)
    x = F.conv2d(x, weights["channels_last"].permute(2, 3, 0, 1), padding=2, dilation=2, groups=16)
    x = F.conv2d(x, weights["grouped"].transpose(1, 2).flatten(0, 1), stride=3, groups=2)
    return F.conv2d(F.prelu(x, weights["slope"]), weights["head"].permute(3, 2, 0, 1)).flatten(1)


class Run:
    def __init__(self, net, loss_function, start):
        self.net, self.loss_function = net, loss_function
        self.weights = {name: weight.clone().requires_grad_() for name, weight in start.items()}
        self.optimizer = torch.optim.Adam(self.weights.values(), lr=0.005)

    def step(self, images, labels):
        self.optimizer.zero_grad()
        loss = self.loss_function(self.net(images, self.weights), labels)
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @torch.no_grad()
    def accuracy(self, images, labels):
        return (self.net(images, self.weights).argmax(1) == labels).double().mean().item()


# In float64 the runs can be held to nine digits at every step, so a small error in a gradient shows.
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
digits = load_digits()
images, labels = torch.tensor(digits.images)[:, None] / 8 - 1, torch.tensor(digits.target)
held_out, training = torch.randperm(len(labels)).tensor_split([HELD_OUT])

start = {name: 0.2 * torch.randn(shape) for name, shape in FILTERS.items()} | {"slope": torch.full([32], 0.25)}
runs = Run(served_net, remote.cross_entropy, start), Run(local_net, F.cross_entropy, start)
steps, widest_gap = 0, 0.0
for epoch in range(1, EPOCHS + 1):
    for batch in training[torch.randperm(len(training))].split(BATCH):
        served, local = (run.step(images[batch], labels[batch]) for run in runs)
        steps, widest_gap = steps + 1, max(widest_gap, abs(served - local))
        assert math.isclose(served, local, rel_tol=1e-9), f"step {steps}: lossd has {served}, PyTorch {local}"
    ours, theirs = (run.accuracy(images[held_out], labels[held_out]) for run in runs)
    print(f"epoch {epoch}: loss {served:.6f} (PyTorch {local:.6f}), held-out accuracy {ours:.1%} ({theirs:.1%})")

torch.testing.assert_close(runs[0].weights, runs[1].weights)
print(f"over {steps} steps the two losses differed by at most {widest_gap:.1e}")
