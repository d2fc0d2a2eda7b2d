"""The Unix socket, which the Python client and the commands use."""
