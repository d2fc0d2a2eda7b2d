"""The running daemon: intake, drain, reads, the listeners, live settings and systemd."""
