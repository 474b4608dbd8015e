"""Networks that draft from a target's hidden states."""
