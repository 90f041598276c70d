"""The checkpoint of a training run, and its older versions. docs/reference/formats.md specifies the format.

A file that cannot be used raises ValueError with a clause, such as "it is damaged", for the caller's own message.
"""
