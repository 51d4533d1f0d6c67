"""`shrink run` and `shrink.auto`: plans for a script's own models, made when they take a step."""
