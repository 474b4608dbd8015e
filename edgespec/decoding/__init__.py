"""The round: plan a draft, score it, verify it, roll back."""
