"""Reading documents into Markdown, JSON and searchable PDFs, on top of the batch runner."""
