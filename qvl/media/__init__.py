"""Media: decoding pictures, documents, video and sound, and choosing the size that they are read at."""
