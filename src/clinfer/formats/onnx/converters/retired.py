"""Experimental operators that the standard dropped with opset 10. Models converted from Caffe or Core ML have them."""

from clinfer.formats.onnx.converters import shapes
from clinfer.formats.onnx.converters.base import Converter, StageBuilder
from clinfer.formats.onnx.converters.elementwise import ACTIVATIONS
from clinfer.formats.onnx.converters.recurrent import affine, scaled_tanh
from clinfer.formats.onnx.nodes import Node
from clinfer.graph import Tensor


def _image_scaler(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    return b.add(b.mul(x, node.get("scale", 1.0)), b.along(b.constant(node.get("bias", 0), x.dtype), 1, x.rank))


def parametric_softplus(b: StageBuilder, x: Tensor, alpha: float, beta: float) -> Tensor:
    return b.mul(ACTIVATIONS["Softplus"](b, b.mul(x, beta)), alpha)


def _crop(b: StageBuilder, node: Node, x: Tensor) -> Tensor:
    left, top, right, bottom = node["border"]
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return b.slice(x, [slice(None), slice(None), slice(top, top + height), slice(left, left + width)])


CONVERTERS: dict[str, Converter] = {
    "Affine": lambda b, node, x: affine(b, x, **node.attrs),
    "ScaledTanh": lambda b, node, x: scaled_tanh(b, x, **node.attrs),
    "Scale": lambda b, node, x: b.mul(x, node.get("scale", 1.0)),
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": lambda b, node, x: parametric_softplus(b, x, node["alpha"], node["beta"]),
    "Crop": _crop,
    "DynamicSlice": shapes.CONVERTERS["Slice"],
}
