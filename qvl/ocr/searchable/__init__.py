"""Writes searchable PDFs: the original's pages, with invisible text for the words that they lack."""
