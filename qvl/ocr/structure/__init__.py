"""What makes a stack of pages a document: running text, headings' levels, nested lists, joins and links."""
