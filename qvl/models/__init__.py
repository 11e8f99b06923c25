"""The model architectures. They record kernel operations into programs, and hold no state of any sequence."""
