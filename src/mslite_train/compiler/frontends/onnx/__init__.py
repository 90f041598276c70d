"""The ONNX format. Every operator is imported by a rule here or by its definition in the standard, or is refused."""
