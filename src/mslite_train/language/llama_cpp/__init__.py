"""Writes the GGUF files that llama.cpp runs. What it would compute or tokenize otherwise than we do is refused."""
