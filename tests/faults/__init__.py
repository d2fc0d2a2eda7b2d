"""The daemon as a real process, under kills, power cuts, full disks, damage and rude clients."""
