"""Run ONNX and TFLite models on any OpenCL device."""
