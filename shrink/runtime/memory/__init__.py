"""Guards the device's memory while a model trains."""
