"""Graph capture: opens custom layers and subclassed models, by tracing their `call`."""
