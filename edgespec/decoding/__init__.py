"""One round of speculation: the tree of guesses, and its verification."""
