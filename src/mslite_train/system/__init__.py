"""What the package needs of Linux: safe writes, mapped files, memory and child processes."""
