"""Starts a local Ray, predicts on two actors, and writes what happened to report.json: `ray_program.py FOLDER`."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import ray

import clinfer
from clinfer.ray import Predictor

FOLDER = Path(sys.argv[1])


class Witness(Predictor):
    def __call__(self, batch):
        # Neither actor goes on until both have a batch, so that one cannot do all the work.
        (FOLDER / f"{os.getpid()}.arrived").touch()
        deadline = time.monotonic() + 600
        while len(list(FOLDER.glob("*.arrived"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        measured = self.__dict__.setdefault("measured", [])
        tune = self.session.tuner._tune
        self.session.tuner._tune = lambda *arguments: measured.extend(results := tune(*arguments)) or results
        columns = super().__call__(batch)
        self.session.tuner._tune = tune
        device = self.session.device
        facts = json.dumps([os.getpid(), device.kind, device.compute_units, len(measured), self.session.tuner.hits])
        return columns | {"actor": np.array([facts] * len(columns["id"]))}


@ray.remote(num_gpus=1, num_cpus=0)
def on_a_gpu():
    try:
        return Predictor(FOLDER / "model.onnx").session.device.kind
    except clinfer.DeviceError as error:
        return str(error)


if __name__ == "__main__":
    local = {"address": "local", "include_dashboard": False, "_temp_dir": str(FOLDER / "r")}
    ray.init(num_cpus=3, num_gpus=1, object_store_memory=100 << 20, **local)
    try:
        blocks = np.split(np.load(FOLDER / "x.npy"), 6)
        items = [{"id": number, "features": row} for number, row in enumerate(np.concatenate(blocks))]
        tuning = {"tuning": "rapid", "tuning_budget": 0.5, "tuning_file": FOLDER / "tuning.csv"}
        predictions = ray.data.from_items(items, override_num_blocks=len(blocks)).map_batches(
            Witness,
            fn_constructor_args=[FOLDER / "model.onnx"],
            fn_constructor_kwargs={"inputs": {"x": "features"}, **tuning},
            compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
            batch_size=len(blocks[0]),
            num_cpus=1,
        )
        rows = sorted(predictions.take_all(), key=lambda row: row["id"])
        report = {
            "columns": list(rows[0]),
            "y": [row["y"].tolist() for row in rows],
            "actors": [json.loads(facts) for facts in {row["actor"] for row in rows}],
            "gpu": ray.get(on_a_gpu.remote()),
            "address": ray.nodes()[0]["NodeManagerAddress"],
        }
        (FOLDER / "report.json").write_text(json.dumps(report))
    finally:
        ray.shutdown()
