"""An HTTP server with OpenAI's routes for chat and text completions."""
