"""The demo's next-word model, in NumPy, and the text that it learns from."""

import re
from collections import Counter
from dataclasses import dataclass
from pydoc_data.topics import topics

import numpy as np

from lossd.protos.tensors import Array

CONTEXT = 3  # words that the model sees
_VOCABULARY, _EMBEDDING, _HIDDEN = 2000, 32, 96
_RARE = "…"


@dataclass(frozen=True)
class Corpus:
    """Python's language reference as rows of word ids: a context, then the word that follows it."""

    vocabulary: list[str]
    training: Array
    held_out: Array

    @classmethod
    def load(cls, rng: np.random.Generator) -> "Corpus":
        # Many topics repeat each other's paragraphs, which would leak into the held-out text.
        paragraphs = dict.fromkeys(part for text in topics.values() for part in text.lower().split("\n\n"))
        words = re.findall(r"[a-z]+|[.,]", " ".join(paragraphs))
        vocabulary = [_RARE, *[word for word, _ in Counter(words).most_common(_VOCABULARY - 1)]]
        ids = {word: index for index, word in enumerate(vocabulary)}
        text = np.array([ids.get(word, 0) for word in words])
        rows = rng.permutation(np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1))
        return cls(vocabulary, rows[2048:], rows[:2048])


class Model:
    """Embeddings, one tanh layer and an output layer, trained by Adam. It has no loss of its own."""

    def __init__(self, words: int, rng: np.random.Generator) -> None:
        def normal(*shape: int) -> Array:
            return (0.1 * rng.standard_normal(shape)).astype(np.float32)

        self.weights = [
            normal(words, _EMBEDDING),
            normal(CONTEXT * _EMBEDDING, _HIDDEN),
            normal(_HIDDEN, words),
            normal(words),
        ]
        self._moments = [(np.zeros_like(weight), np.zeros_like(weight)) for weight in self.weights]
        self._steps = 0

    def forward(self, contexts: Array) -> tuple[Array, Array]:
        """The logits, and the hidden layer that `backward` needs."""
        table, inner, outer, bias = self.weights
        hidden = np.tanh(table[contexts].reshape(len(contexts), -1) @ inner)
        return hidden @ outer + bias, hidden

    def backward(self, contexts: Array, hidden: Array, grad_logits: Array) -> list[Array]:
        table, inner, outer, _ = self.weights
        grad_hidden = (grad_logits @ outer.T) * (1 - hidden**2)
        grad_table = np.zeros_like(table)
        np.add.at(grad_table, contexts, (grad_hidden @ inner.T).reshape(*contexts.shape, -1))
        grad_inner = table[contexts].reshape(len(contexts), -1).T @ grad_hidden
        return [grad_table, grad_inner, hidden.T @ grad_logits, grad_logits.sum(axis=0)]

    def step(self, gradients: list[Array], rate: float) -> None:
        self._steps += 1
        rate *= (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        for weight, (mean, square), gradient in zip(self.weights, self._moments, gradients, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-8)
