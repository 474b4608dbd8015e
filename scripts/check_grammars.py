from scripts.check.grammars import cases, difference, takes  # noqa: F401
