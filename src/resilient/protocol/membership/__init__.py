"""Which hosts of a pool train together. docs/architecture.md is the long version.

The pool holds numbered *epochs*, each created once. The newest lists some hosts, of which the first
is the *head*. Every other launcher reports to the head, which creates the next epoch when the group
must change. If the head is lost, the next host on the list creates one that makes itself the head.
"""
