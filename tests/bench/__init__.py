"""`make bench`: the queue and its peers, in one run."""
