"""The machine: cores, memory, worker processes and progress bars."""
