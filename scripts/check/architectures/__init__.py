"""Makes the table of architectures; see __main__.py."""
