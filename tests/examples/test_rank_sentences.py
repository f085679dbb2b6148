import runpy
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from clinfer.opencl import select_device

EXAMPLE = Path(__file__).parents[2] / "examples" / "rank_sentences.py"
REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def similarities(query, sentences):
    """By ONNX Runtime, one text at a time and without padding."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_padding()
    session = onnxruntime.InferenceSession(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    vectors = []
    for text in [query, *sentences]:
        ids = np.array([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feeds)[0][0].mean(axis=0)
        vectors.append(mean / np.linalg.norm(mean))
    return [float(vector @ vectors[0]) for vector in vectors[1:]]


@pytest.mark.slow
def test_ranks_by_meaning_and_tunes_only_once(monkeypatch, capsys, tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    device = select_device()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
        example["main"]()
        preamble, ranking = capsys.readouterr().out.split("\n\n")
        query, *lines = ranking.splitlines()
        scores, sentences = zip(*(line.split(maxsplit=1) for line in lines), strict=True)
        assert [float(score) for score in scores] == pytest.approx(similarities(query, sentences), abs=2e-3)
        assert sorted(scores, key=float, reverse=True) == list(scores)
        assert device.name in preamble
        return preamble, sentences[0]

    preamble, best = run("--budget", "0.5")
    assert "tuning" in preamble
    assert "pasta" in best
    results = example["tuning_file"](device).read_text()
    assert len(results.splitlines()) > 1

    preamble, best = run("Will", "I need an umbrella?")
    assert "tuning" not in preamble
    assert "rain" in best
    assert example["tuning_file"](device).read_text() == results

    lines = [f"There are {count} chairs." for count in range(32)] + ["", "  Le café est fermé."]
    (tmp_path / "lines.txt").write_text("\n".join(lines), "utf-8")
    assert run("A closed coffee shop", "--file", str(tmp_path / "lines.txt"))[1] == "Le café est fermé."
