from tests.support.site import away_from_real_daemons, own, shared

__all__ = ["away_from_real_daemons", "own", "shared"]
