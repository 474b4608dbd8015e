"""Ways to guess the next tokens, one file each. base.py holds their contract, and registry.py lists them."""
