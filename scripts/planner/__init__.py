"""The planner on simulated machines."""
