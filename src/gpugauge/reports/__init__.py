"""Shows results: views build a document, which the terminal, Markdown and HTML draw. Also the exports."""
