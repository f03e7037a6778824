"""One rank asks a service that never answers. That is a hang, at the remote limit and no sooner."""

import socket

from job import RANK, Job, fault

EXPECT = [
    {
        "cause": "absent",
        "culprits": [1],
        "state": "idle",
        "mentions": ["127.0.0.7"],
        "seconds": (19, 26),
    }
]

job = Job()
job.train()
if RANK == 1:
    service = socket.create_server(("127.0.0.7", 0))
    link = socket.create_connection(service.getsockname())
    link.sendall(b"GET /shard-17 HTTP/1.0\r\n\r\n")
    fault()
    link.recv(4096)  # culprit
job.train()
