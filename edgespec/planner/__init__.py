"""Decides how many tokens to guess, and which, from measured costs and acceptance."""
