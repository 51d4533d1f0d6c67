"""`shrink run` puts this folder on PYTHONPATH, so that Python imports its `sitecustomize`."""
