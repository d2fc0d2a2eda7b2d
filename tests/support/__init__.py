"""What the tests stand on. Each module's docstring shows how to use it.

model    a strict model of full Milvus, pure and fast enough for simulation
standin  that model behind a gRPC port, with a log of calls
faults   the ways in which the stand-in can be told to misbehave
lite     Milvus Lite as a child process
full     a full Milvus as a child process
features which Milvus has what
proxy    a TCP proxy that cuts, stalls and delays
daemon   the product as a child process
server   what the stand-in, Lite and a real Milvus have in common
raw      requests and a stub with no SDK retries or checks in the way
samples  schemas and rows
waiting  `wait_until`
"""
