"""Start and stop: settings, devices, listeners and security."""
