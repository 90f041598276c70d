"""The .ms format, which is also what the bundled converter makes of TFLite and MindIR files."""
