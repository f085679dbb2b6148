"""CPU seconds from a file to its kernels' source, by size of graph. From tests/: `python -m model_files.load_time`."""

import argparse
import gc
import itertools
import time

from model_files import long_graphs, planning
from onnx_format.stage_driver import run_model

from clinfer.formats import load_model


def seconds(data):
    """For reading, for tracing (with a run in NumPy, which stages need), and for planning and writing kernels."""
    gc.collect()
    marks, stages, target = [time.process_time()], [], planning.TARGETS[0]
    model = load_model(data)
    marks.append(time.process_time())
    run_model(model, {"x": long_graphs.X}, stages)
    marks.append(time.process_time())
    for stage in stages:
        planning.write_kernels(planning.work_of(stage.graph, target), target)
    marks.append(time.process_time())
    return [after - before for before, after in itertools.pairwise(marks)]


def main():
    shapes = {shape.__name__: shape for shape in long_graphs.SHAPES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(shapes), help=", ".join(shapes))
    parser.add_argument("--nodes", type=int, nargs=2, default=[1000, 10_000])
    parser.add_argument("--formats", nargs="+", default=list(long_graphs.WRITERS))
    arguments = parser.parse_args()
    print("| format | graph | {:,} nodes | {:,} nodes | ratio | read + trace + plan |".format(*arguments.nodes))
    print("|---|---|---|---|---|---|")
    for format, name in itertools.product(arguments.formats, arguments.shapes):
        _, few, many = (seconds(long_graphs.built(format, shapes[name], count)) for count in (20, *arguments.nodes))
        parts = " + ".join(f"{each:.2f}" for each in many)
        cells = format, name.replace("_", " "), f"{sum(few):.2f}", f"{sum(many):.2f}", f"{sum(many) / sum(few):.1f}"
        print("|", " | ".join([*cells, parts]), "|", flush=True)


if __name__ == "__main__":
    main()
