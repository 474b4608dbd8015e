"""From logits to tokens: the sampler, JSON schemas and grammars."""
