"""ONNX models: scored by onnxruntime, and attacked through a copy of their graph in torch."""
