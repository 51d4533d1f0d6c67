"""What all readers share: formats, containers, limits and stored code."""
