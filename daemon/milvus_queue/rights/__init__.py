"""Whose rights: what each caller's own token has been seen to be allowed in Milvus.

A forwarded call carries its caller's token, so Milvus judges it. This package is for what the
daemon answers without Milvus: acknowledgements, and the catalog and the mirror in an outage.

    identity   one token, and what probes have shown of it
    roster     the tokens that Milvus has accepted; strangers; the copy on disk
    saved      that copy's format, and the slow hash that stands in for a token
    prober     sending probes, on demand and in the background
    rights     the questions that the rest of the daemon asks
"""
