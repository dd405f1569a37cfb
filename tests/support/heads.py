"""Random calls of the heads' losses."""

import math

import numpy as np

from .oracle import normal, pick


def draw_head(rng, positions, width, classes, dtype="float32"):
    return {
        "input": normal(rng, (*positions, width), dtype, scale=1),
        "linear_weight": normal(rng, (classes, width), dtype, scale=2 / math.sqrt(width)),
        "linear_bias": pick(rng, None, normal(rng, classes, dtype, scale=1)),
    }


def draw_options(rng, positions, classes, dtype):
    target, reduction = np.asarray(rng.integers(classes, size=positions)), pick(rng, "mean", "sum", "none")
    target.reshape(-1)[1::3] = -100
    return {
        "target": pick(rng, target, target, (rng.random((*positions, classes)) * 2.2 / classes).astype(dtype)),
        "reduction": reduction,
        "denominator": pick(rng, None, 12.5) if reduction == "mean" else None,
        "weight": pick(rng, None, rng.uniform(0.1, 2, classes)),
        "sample_weight": pick(rng, None, np.asarray(rng.uniform(0, 2, positions))),
        "label_smoothing": pick(rng, None, None, 0.1),
        "z_loss": pick(rng, None, 0.01),
        "softcap": pick(rng, None, None, 5.0),
        "logit_scale": pick(rng, None, None, 0.5),
        "outputs": pick(rng, (), ("lse", "argmax", "entropy")),
    }


def draw_cosine(rng, target):
    margins = {"margin": pick(rng, None, 0.35), "angular_margin": pick(rng, None, 0.5, 1.6)}
    return {"cosine": True, "linear_bias": None, "logit_scale": 4.0} | (margins if target.dtype.kind == "i" else {})


def draw_sampled(rng, positions, width, classes, count, dtype="float32", are_shared=None):
    call, options = draw_head(rng, positions, width, classes, dtype), draw_options(rng, positions, 1, dtype)
    call |= {name: options[name] for name in ("reduction", "denominator", "sample_weight", "logit_scale")}
    call["target"] = np.asarray(rng.integers(classes, size=positions))
    call["target"].reshape(-1)[1::3] = -100
    are_shared = pick(rng, True, False) if are_shared is None else are_shared
    negatives = rng.integers(classes, size=(count,) if are_shared else (*positions, count))
    call |= {
        "negatives": negatives,
        "log_q": pick(rng, None, normal(rng, negatives.shape, dtype, scale=1)),
        "target_log_q": pick(rng, None, normal(rng, positions, scale=1)),
        "sparse": pick(rng, None, True),
    }
    return call | pick(rng, {}, draw_cosine(rng, call["target"]))


def stable_top_k(logits, k, exclusions=None):
    """The scores and the classes, given a list of classes to leave out for each position."""
    rows = logits.reshape(-1, logits.shape[-1])
    scores, classes = np.full((len(rows), k), -np.inf), np.full((len(rows), k), -1)
    for number, row in enumerate(rows):
        order = np.argsort(-np.where(np.isnan(row), np.inf, row), kind="stable")
        best = order[~np.isin(order, exclusions[number] if exclusions else [])][:k]
        scores[number, : len(best)], classes[number, : len(best)] = row[best], best
    return scores.reshape(*logits.shape[:-1], k), classes.reshape(*logits.shape[:-1], k)
