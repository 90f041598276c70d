"""Readers and writers that turn the bytes of .ms, TFLite and safetensors files into plain records, and back."""
