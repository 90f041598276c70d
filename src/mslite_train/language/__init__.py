"""Fine-tunes language models: `LanguageModel`, its samples and tokens, and the files that it writes."""
