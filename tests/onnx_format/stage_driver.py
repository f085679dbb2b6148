"""Runs a model's stages with NumPy alone, so that a fault found here is the importer's."""

import numpy as np

from clinfer.formats import load_model
from clinfer.formats.model import Model, Placeholder
from clinfer.graph import evaluate


def traced(part, values, read=None):
    """The part's next stage, at these values alone. `read` gathers the names of those whose contents it took."""

    def placeholder(name, array):
        def contents():
            if read is not None:
                read.add(name)
            return np.array(array)

        return Placeholder(array.shape, array.dtype, lambda: contents().ravel().tolist(), contents)

    needed = {name: values[name] for name in part.needs if name in values}
    return part.trace({name: placeholder(name, x) if hasattr(x, "dtype") else x for name, x in needed.items()})


def run_model(source, feeds, stages=None, read=None):
    """The outputs in order. `stages` gathers every stage that ran."""
    model = source if isinstance(source, Model) else load_model(source)

    def run(part, values):
        while part is not None:
            stage = traced(part, values, read)
            if stages is not None:
                stages.append(stage)
            values.update(evaluate(stage.graph, values))
            if stage.host_step is not None:
                stage.host_step(values, run)
            part = stage.rest

    values = dict(feeds)
    run(model.start, values)
    return [values[info.name] for info in model.outputs]
