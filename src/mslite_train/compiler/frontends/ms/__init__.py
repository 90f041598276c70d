"""The frontend for MindSpore Lite's .ms format, which is also what the bundled converter makes of MindIR files."""
