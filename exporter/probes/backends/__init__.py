"""One class for each kind of backend, which knows how to learn that a call has ended.

They poll, and never register a callback: that would make one of torch's threads wait for the GIL,
and deadlock any code that waits for the operation while it holds the GIL.
"""
