"""A report as text, Markdown and HTML. Whatever came from the user stays text in all three."""
