"""Models in from other libraries, and out to ONNX. Each direction imports its extra on first use."""
