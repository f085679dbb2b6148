"""Uses a library that drives ONNX Runtime, and prints its results as JSON: `library_programs.py NAME [clinfer]`."""

import json
import sys
from pathlib import Path


def magika():
    from magika import Magika

    detector = Magika()
    table = "\n".join(["name,size,price", *(f"item{n},{n},{n * 1.5}" for n in range(40))])
    samples = [Path(json.__file__).read_text(), json.dumps({f"key{n}": [n, None] for n in range(40)}), table]
    results = [detector.identify_bytes(sample.encode()) for sample in samples]
    return [str(result.output.label) for result in results], [result.score for result in results]


def fastembed():
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import hf_hub_download

    repository = "Xenova/all-MiniLM-L6-v2"
    for name in ("onnx/model.onnx", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        hf_hub_download(repository, name)
    folder = Path(hf_hub_download(repository, "config.json")).parent
    TextEmbedding.add_custom_model(repository, PoolingType.MEAN, True, ModelSource(hf=repository), dim=384)
    model = TextEmbedding(repository, specific_model_path=str(folder), threads=2)
    vectors = model.embed(["A kitten fell asleep on the windowsill.", "Heavy rain is expected."])
    return [], [vector.tolist() for vector in vectors]


def rapidocr():
    import numpy as np
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page = Image.new("RGB", (320, 128), "white")
    ImageDraw.Draw(page).multiline_text((12, 16), "Kernels are\ntuned in 2 steps", "black", ImageFont.load_default(36))
    result = RapidOCR(params={"Det.limit_side_len": 128, "Global.log_level": "error"})(np.asarray(page))
    return list(result.txts), list(result.scores)


if __name__ == "__main__":
    if sys.argv[2:]:
        import clinfer.compat.onnxruntime

        clinfer.compat.onnxruntime.install()
    words, numbers = globals()[sys.argv[1]]()
    native = any("onnxruntime_pybind11_state" in name and ".so" in repr(each) for name, each in sys.modules.items())
    print(json.dumps({"words": words, "numbers": numbers, "native": native}))
