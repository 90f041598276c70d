"""Bytes to records and back: .ms, TFLite and safetensors."""
