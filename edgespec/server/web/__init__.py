"""The socket, the routes, the queue and the metrics."""
