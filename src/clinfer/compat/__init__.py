"""Other runtimes' Python interfaces over clinfer: `clinfer.compat.onnxruntime` and `clinfer.compat.litert`."""
