"""Makes and edits ONNX graphs."""
