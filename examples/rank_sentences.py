"""Ranks sentences by how close their meaning is to a query's, with all-MiniLM-L6-v2 on tuned OpenCL kernels."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from platformdirs import user_cache_path
from rich.console import Console
from rich.progress import Progress
from tokenizers import Tokenizer

import clinfer
from clinfer.opencl import Device, select_device

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 32
QUERY = "What should I cook tonight?"
SENTENCES = [
    "The last train to the airport leaves at midnight.",
    "This pasta recipe makes a quick and easy dinner.",
    "A kitten fell asleep on the windowsill.",
    "Shares dropped sharply after the bank raised its rates.",
    "Fry the onions gently, then add garlic and tomatoes.",
    "Graphics cards multiply large matrices very fast.",
    "Heavy rain is expected over the weekend.",
]


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()
    return tokenizer


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([each.ids for each in encodings]),
        "attention_mask": np.array([each.attention_mask for each in encodings]),
        "token_type_ids": np.array([each.type_ids for each in encodings]),
    }


def embed(session: clinfer.Session, tokens: dict[str, np.ndarray]) -> np.ndarray:
    """A unit vector for each text: the direction of the mean of its tokens' states."""
    states = session.run(tokens)["last_hidden_state"]
    sums = (states * tokens["attention_mask"][..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def tuning_file(device: Device) -> Path:
    """One for each device, so that its existence tells that this device has been tuned."""
    return user_cache_path("clinfer") / f"rank-sentences-{re.sub(r'[^A-Za-z0-9]+', '-', device.identity)}.csv"


@contextmanager
def open_model(device: Device, budget: float) -> Iterator[clinfer.Session]:
    file, console = tuning_file(device), Console(stderr=True)
    tuning = {} if file.exists() else {"tuning": "rapid", "tuning_budget": budget}
    if tuning:
        print(f"First run on this device: tuning kernels for about {budget:g} s. Later runs reuse the results.")
    bar = Progress(console=console, transient=True, refresh_per_second=2)
    task = bar.add_task("")

    def progress(activity: str, done: int, total: int) -> None:
        bar.update(task, description=activity, completed=done, total=total)
        if console.is_terminal:
            bar.start()

    model = f"hf://{REPOSITORY}/onnx/model.onnx"
    try:
        with clinfer.Session(model, device, tuning_file=file, progress=progress, **tuning) as session:
            yield session
    finally:
        bar.live.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="*", help=f"(default: {QUERY})")
    parser.add_argument("--file", type=Path, help="search the lines of this file, and show the best ten")
    parser.add_argument("--device", default="auto", help="auto, gpu, cpu, an index, or part of a name")
    parser.add_argument("--budget", type=float, default=15, help="seconds of tuning on the first run (default: 15)")
    options = parser.parse_args()
    query = " ".join(options.query) or QUERY
    sentences = SENTENCES
    if options.file:
        sentences = [line.strip() for line in options.file.read_text("utf-8-sig").splitlines() if line.strip()]
    tokenizer, texts = load_tokenizer(), [query, *sentences]
    batches = (tokenize(tokenizer, texts[start : start + BATCH]) for start in range(0, len(texts), BATCH))

    device = select_device(options.device)
    print(f"Running on {device}")
    with open_model(device, options.budget) as session:
        vectors = np.concatenate([embed(session, batch) for batch in batches])
    print(f"\n{query}")
    for similarity, sentence in sorted(zip(vectors[1:] @ vectors[0], sentences, strict=True), reverse=True)[:10]:
        print(f"  {similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    try:
        main()
    except (clinfer.Error, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
