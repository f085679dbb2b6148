"""ResNet-18 as an ONNX model, from the weights that timm publishes. This spares the examples PyTorch."""

from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file


def resnet18() -> bytes:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []

    def node(operator: str, *inputs: str, **attributes: object) -> str:
        name = f"{operator}{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolve(x: str, convolution: str, norm: str, stride: int = 1) -> str:
        margin = weights[f"{convolution}.weight"].shape[-1] // 2
        x = node("Conv", x, f"{convolution}.weight", strides=[stride] * 2, pads=[margin] * 4)
        statistics = (f"{norm}.{name}" for name in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", x, *statistics)

    x = node("Relu", convolve("image", "conv1", "bn1", stride=2))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        shortcut = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride=2) if shrinks else x
        x = node("Relu", convolve(x, f"{block}.conv1", f"{block}.bn1", stride=2 if shrinks else 1))
        x = node("Relu", node("Add", convolve(x, f"{block}.conv2", f"{block}.bn2"), shortcut))
    logits = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info(logits, TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
