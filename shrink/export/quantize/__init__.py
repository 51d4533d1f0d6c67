"""float16 and int8 forms of an ONNX graph."""
