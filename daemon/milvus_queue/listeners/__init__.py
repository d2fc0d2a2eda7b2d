"""The ways in. A listener translates its protocol into calls on the queue, and decides nothing."""
