"""Operating-system services: atomic writes, memory-mapped files, out-of-memory detection and child processes."""
