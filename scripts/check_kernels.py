from scripts.check.kernels import differing_widths, perplexity  # noqa: F401
