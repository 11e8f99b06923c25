"""Reading GGUF files and users' text files, and fetching from the Hugging Face hub."""
