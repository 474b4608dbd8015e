"""Batch jobs: a file of requests, answered without a socket."""
