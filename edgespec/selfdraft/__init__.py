"""Cuts a draft from the target itself, by dropping layers as Draft & Verify does."""
