"""The APIs that are served. Each translates its requests for `Completion`, and the replies back."""
