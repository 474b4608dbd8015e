"""Cuts a draft from the target itself, by dropping layers (Draft & Verify; Zhang et al., 2023)."""
