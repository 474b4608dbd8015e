"""An HTTP server with OpenAI's routes for chat and text completions, and the same for a file of requests."""
