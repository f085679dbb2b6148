"""Runs a model's stages with NumPy alone, so that a fault found here is the importer's."""

from clinfer.formats import load_model
from clinfer.formats.model import Model
from clinfer.graph import evaluate


def run_model(source, feeds, stages=None):
    """The outputs in order. `stages` gathers every stage that ran."""
    model = source if isinstance(source, Model) else load_model(source)

    def run(part, values):
        while part is not None:
            stage = part.trace(values)
            if stages is not None:
                stages.append(stage)
            values.update(evaluate(stage.graph, values))
            if stage.host_step is not None:
                stage.host_step(values, run)
            part = stage.rest

    values = dict(feeds)
    run(model.start, values)
    return [values[info.name] for info in model.outputs]
