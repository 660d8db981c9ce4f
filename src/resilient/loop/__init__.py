"""The engine behind `Loop`, which ties the protocol, the store and the runtime together."""
