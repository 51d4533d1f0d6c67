"""Plans for an inference budget, which an ONNX file meets."""
