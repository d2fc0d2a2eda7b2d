"""The daemon as a process: settings, start-up, signals, systemd and logs."""
