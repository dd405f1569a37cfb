"""linear_cross_entropy equals cross_entropy of its logits, also where those are infinite or NaN."""

import itertools

import numpy as np
import pytest
from numpy import inf, nan
from support.oracle import normal

OUTPUTS = "lse", "argmax", "entropy"
PAIRS = list(itertools.product([inf, -inf, nan], repeat=2))

# Positions, width, classes, and the two classes that are not finite. The cuts are the CPU's.
LAYOUTS = {
    "one vector": (2, 2, 5, [1, 3]),
    "two vectors": (2, 2, 40, [1, 33]),
    "two tiles": (256, 2, 1100, [1, 1099]),
    "two spans": (2, 400, 700, [1, 699]),
}


def check_head(client, head, **options):
    def same(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)

    hidden, matrix = head["input"], head["linear_weight"]
    with np.errstate(all="ignore"):
        logits = hidden @ matrix.T + head.get("linear_bias", 0)
    options["reduction"], upstream = "none", np.ones(len(hidden))
    expected = client.forward("cross_entropy", input=logits, outputs=OUTPUTS, **options)
    for outputs in ("lse", "normalizer"), (*OUTPUTS, "normalizer"):  # which take different ways
        found = client.forward("linear_cross_entropy", outputs=outputs, **head, **options)
        same(found.normalizer, expected.lse)
        for name in "output", *outputs[:-1]:
            same(found[name], expected[name])

    soft = ["target"] * (options["target"].ndim == 2)
    grads = dict(client.backward("cross_entropy", upstream, input=logits, gradients=["input", *soft], **options))
    slopes = grads["input"]
    with np.errstate(all="ignore"):
        grads |= {"input": slopes @ matrix, "linear_weight": slopes.T @ hidden, "linear_bias": slopes.sum(axis=0)}
    for names, normalizer in ([*head, *soft], None), (head.keys() - {"input"}, found.normalizer):
        call = {"gradients": sorted(names), "normalizer": normalizer, **head, **options}
        for name, gradient in dict(client.backward("linear_cross_entropy", upstream, **call)).items():
            same(gradient, grads[name])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_mix_in_every_order(client, device, rng, layout):
    positions, width, classes, odd = LAYOUTS[layout]
    if device == "emulated" and classes > 40:
        pytest.skip("a GPU takes this head in one tile")
    options = itertools.cycle([{}, {"label_smoothing": 0.1, "z_loss": 0.01}, {"softcap": 5.0}, {"logit_scale": 0.5}])
    head = {
        "input": normal(rng, (positions, width), scale=1),
        "linear_weight": normal(rng, (classes, width), scale=0.1),
    }
    for pair in PAIRS:
        head["linear_bias"] = np.zeros(classes, "float32")
        head["linear_bias"][odd] = pair
        check_head(client, head, target=np.arange(positions) % 2, **next(options))


@pytest.mark.parametrize(
    "options",
    [
        {"target": np.float32([[0.5, 0, 0.5]])},
        {"target": np.array([0]), "weight": np.float32([1, 0, 1]), "label_smoothing": 0.1},
    ],
    ids=["probability", "weight"],
)
def test_a_class_that_the_matrix_masks_costs_nothing_at_a_share_of_zero(client, options):
    check_head(client, {"input": np.float32([[1]]), "linear_weight": np.float32([[1], [-inf], [2]])}, **options)
