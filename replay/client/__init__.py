"""The timed load generator: a process of its own that reads a schedule and appends to a journal.

It imports only the standard library, httptools and msgspec, and its own modules by relative name, so that
this folder can be copied to a GPU host and run there.
"""
