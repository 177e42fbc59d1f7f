"""Each module here has `ROUTES`, and may have `lifespan(head)` for work that lasts with the server.

The server ends abruptly, so a lifespan cannot count on running its end.
A signed-in browser may use any GET route, so none of those may change anything.
"""
