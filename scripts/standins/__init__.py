"""Models that stand in for trained hybrids: random weights of any size, and SmolLM2 grafted into a hybrid."""
