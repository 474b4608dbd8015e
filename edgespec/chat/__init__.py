"""Between a conversation and a model's text: templates, reasoning and tool calls."""
