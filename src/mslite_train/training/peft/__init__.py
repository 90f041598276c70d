"""Saves and loads LoRA adapters in the folder format of Hugging Face's peft library."""
