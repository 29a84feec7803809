"""Archives, the cache, and δ and ONNX as files. Needs no torch."""
