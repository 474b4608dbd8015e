from scripts.measure.constraints import CASES  # noqa: F401
