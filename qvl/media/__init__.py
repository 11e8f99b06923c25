"""Media: decoding pictures, and choosing the size they are read at."""
