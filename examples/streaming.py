"""Streaming generators: use a task's results while it is still producing them."""

import ray


@ray.remote
def square_root_steps(number):
    """Newton's method, yielding every better guess."""
    guess = number
    while abs(guess * guess - number) > 1e-12:
        guess = (guess + number / guess) / 2
        yield guess


ray.init()

# Calling a generator gives a stream of references, one for each `yield`.
for step, ref in enumerate(square_root_steps.remote(2.0), start=1):
    guess = ray.get(ref)
    print(f"step {step}: {guess:.15f}")

assert abs(guess - 2**0.5) < 1e-12
