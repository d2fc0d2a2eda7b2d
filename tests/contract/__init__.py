"""What the product assumes about Milvus, checked on every server that the suite can reach.

Where Milvus Lite differs, a test states both behaviours, so that a change in either is noticed.
"""
