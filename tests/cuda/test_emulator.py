"""The emulator catches bugs that are planted in the real kernels."""

import shutil

import pytest
from support.launches import check_softmax, cuda_backend
from support.oracle import normal

from lossd.server.kernels import DeviceLost, cuda
from lossd.server.kernels.cuda import compiler

WRONG_VALUES = AssertionError, "Not equal to tolerance"
BUGS = {
    "a read past a row": ("softmax.cu", "logits[c]);", "logits[c + 1]);", *WRONG_VALUES),
    "a write past an array": ("softmax.cu", "results[number]", "results[number + 1]", DeviceLost, "outside its memory"),
    "a write past shared memory": (
        "softmax.cu",
        "16 * args.kept_packs",
        "16 * args.kept_packs + 32",
        DeviceLost,
        "outside",
    ),
    "no barrier after a write": ("team.cuh", "__syncthreads();  // the partials are written", "", *WRONG_VALUES),
    "no barrier after a read": ("team.cuh", "__syncthreads();  // the partials are read", "//", *WRONG_VALUES),
    "a barrier for some threads": (
        "softmax.cu",
        "if (!row) return;",
        "if (team.rank) __syncthreads();",
        DeviceLost,
        "barrier",
    ),
}


@pytest.fixture
def check_kernel(stand_in, rng, monkeypatch, tmp_path):
    """Compiles one kernel from a copy of the sources in `tmp_path`, and checks it on wide rows."""
    shutil.copytree(compiler.FOLDER, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(compiler, "FOLDER", tmp_path)
    monkeypatch.setattr(cuda, "SOURCES", [compiler.Source("softmax.cu", ("row_softmax<float32, true, false>",))])
    return lambda: check_softmax(cuda_backend(stand_in), rng, normal(rng, (4, 5001, 1)))


def test_without_a_planted_bug_the_check_passes(check_kernel):
    check_kernel()


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_caught(check_kernel, tmp_path, bug):
    file, right, wrong, error, message = BUGS[bug]
    text = (tmp_path / file).read_text("utf-8")
    assert text.count(right) == 1
    (tmp_path / file).write_text(text.replace(right, wrong), "utf-8")
    with pytest.raises(error, match=message):
        check_kernel()
