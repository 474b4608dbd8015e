"""Messages, chat templates, reasoning marks, and turning tokens into text."""
