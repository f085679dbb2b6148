"""Seeded inputs that are distributed like real ones."""

from __future__ import annotations

import numpy as np
from model_cache import Feeds
from numpy.typing import NDArray

__all__ = ["bert_tokens", "normalised_pictures", "pictures"]

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BERT_START, BERT_END, BERT_FIRST_WORD = 101, 102, 1996


def pictures(rng: np.random.Generator, batch: int, height: int, width: int) -> NDArray[np.float32]:
    """Channels-last RGB in [0, 1] with detail at every scale. To a network all white noise looks alike."""
    total = np.zeros((batch, height, width, 3))
    cell_sizes = [2**octave for octave in range(max(height, width).bit_length())]
    for cell in cell_sizes:
        grid = (batch, height // cell + 1, width // cell + 1)
        noise = rng.normal(size=(*grid, 1)) + 0.5 * rng.normal(size=(*grid, 3))
        total += noise[:, np.arange(height) // cell][:, :, np.arange(width) // cell]
    return np.ascontiguousarray((0.5 + 0.2 * total / np.sqrt(len(cell_sizes))).clip(0, 1), np.float32)


def normalised_pictures(rng: np.random.Generator, batch: int, height: int = 224, width: int = 224) -> Feeds:
    """Channels-first pictures, normalised as for ImageNet."""
    values = (pictures(rng, batch, height, width) - IMAGENET_MEAN) / IMAGENET_DEVIATION
    return {"image": np.ascontiguousarray(values.transpose(0, 3, 1, 2), np.float32)}


def bert_tokens(rng: np.random.Generator, batch: int, length: int = 128, vocabulary: int = 30522) -> Feeds:
    """A padded batch of sentences: the first fills `length`, the others at least half of it."""
    lengths = rng.integers((length + 1) // 2, length + 1, batch)
    lengths[0] = length
    mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(BERT_FIRST_WORD, vocabulary, (batch, length)) * mask
    ids[:, 0] = BERT_START
    ids[np.arange(batch), lengths - 1] = BERT_END
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
