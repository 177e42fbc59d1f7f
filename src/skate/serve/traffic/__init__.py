"""The path of a request: proxy or handle, router, link, and then channel, job and user's code."""
