"""ONNX's back-end interface. The module itself is a back end, as `onnx.backend.test.BackendTest` expects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from clinfer.errors import DeviceError, InputError, OptionError, UnsupportedError
from clinfer.formats import load_model
from clinfer.opencl import select_device
from clinfer.session import Session

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_DEVICES = {"CPU": "cpu", "CUDA": "gpu"}


class PreparedModel(base.BackendRep):
    """A model that is ready to run. `session` is its Session, for the caller to profile or close."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The inputs are one array, a list in the model's order, or a dict. The outputs can be indexed by name too."""
        if options:
            raise OptionError(f"run takes no options, and was given {', '.join(options)}")
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [info.name for info in self.session.inputs]
            if len(values) != len(names):
                raise InputError(f"the model takes {len(names)} inputs ({', '.join(names)}), not {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        outputs, names = self.session.run(inputs), [info.name for info in self.session.outputs]
        return base.namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class Backend(base.Backend):
    """ONNX's back-end interface to clinfer.

    The device is "CPU", "CUDA" (the best GPU of any make) or any that Session takes. Options are Session's.
    """

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            load_model(model.SerializeToString())
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        return PreparedModel(Session(model.SerializeToString(), device=_DEVICES.get(device, device), **options))

    @classmethod
    def run_model(cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
        prepared = cls.prepare(model, device, **options)
        with prepared.session:
            return prepared.run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """The option `opset_version` is the version of the node's domain. Outputs need no declaring."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping) and len(inputs) != len(names):
            raise InputError(f"the node takes {len(names)} inputs, not {len(inputs)}")
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=True))
        feeds = {name: np.asarray(value) for name, value in given.items()}
        declared = [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = onnx.defs.onnx_opset_version()
        versions = {"": newest, node.domain: options.pop("opset_version", newest)}
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", declared, outputs),
            opset_imports=[onnx.helper.make_opsetid(*pair) for pair in versions.items()],
        )
        return cls.run_model(model, feeds, device, **options)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            select_device(_DEVICES.get(device, device))
        except DeviceError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
