import re
import socket
import subprocess
import sys

import numpy as np
import pytest
from support.servers import clean_environment

from lossd.cli.language_model import CONTEXT, Model


def demo(*flags, **variables):
    command = [sys.executable, "-P", "-m", "lossd.cli", "demo", *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment(**variables), timeout=170)


def test_a_short_run_lowers_the_loss_and_reports_on_the_service():
    with socket.create_server(("127.0.0.1", 0)) as mute_proxy:
        proxy = f"http://127.0.0.1:{mute_proxy.getsockname()[1]}"
        result = demo("--steps", 30, "--workers", 3, http_proxy=proxy, no_proxy="")
    assert (result.returncode, result.stderr) == (0, "")
    (first, last), (before, after) = np.float32(re.findall(r"The loss fell from (\S+) to (\S+)\.", result.stdout))
    assert (last < first - 0.5, after < before - 0.05) == (True, True)
    memory = dict(re.findall(r"(shard \d|worker) +█+ (\d+) MiB", result.stdout))
    assert int(memory["shard 0"]) == int(memory["shard 1"]) == pytest.approx(2_000_000 * 65 * 4 / 2**21, abs=2)
    assert int(memory["worker"]) < int(memory["shard 0"])
    for part in "step 30", "The server's batches", "Latency of 90 calls", "p99":
        assert part in result.stdout


@pytest.mark.parametrize(("rate", "encoding"), [(0, "ascii"), (1e38, "utf-8")], ids=["stands still", "overflows"])
def test_it_fails_when_the_loss_does_not_fall(rate, encoding):
    result = demo("--steps", 4, "--learning-rate", rate, PYTHONIOENCODING=encoding)
    assert result.returncode == 1
    assert "The loss did not fall" in result.stdout, result.stderr


def test_it_says_why_its_server_did_not_start():
    result = demo(LOSSD_THREADS="many")
    assert result.returncode == 1
    assert "--threads" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_models_gradients_match_finite_differences(rng):
    model = Model(7, rng)
    contexts, upstream = rng.integers(7, size=(5, CONTEXT)), rng.standard_normal((5, 7))
    gradients = model.backward(contexts, model.forward(contexts)[1], upstream)
    for weight, gradient in zip(model.weights, gradients, strict=True):
        step = 1e-3 * rng.standard_normal(weight.shape)
        weight += step
        above = model.forward(contexts)[0]
        weight -= 2 * step
        below = model.forward(contexts)[0]
        weight += step
        assert np.vdot(above - below, upstream) / 2 == pytest.approx(np.vdot(gradient, step), rel=0.01)
