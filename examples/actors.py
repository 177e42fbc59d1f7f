"""Actors: buyers race for the seats of one box office, which never sells a seat twice.

This one imports skate by its own name, so plain `python examples/actors.py` runs it.
"""

import skate as ray

SEATS = 100


class SoldOut(Exception):
    pass


@ray.remote
class BoxOffice:
    """Lives in a process of its own and takes one call at a time, so it needs no locks."""

    def __init__(self, seats):
        self.free = list(range(seats))

    def sell(self):
        if not self.free:
            raise SoldOut
        return self.free.pop()


@ray.remote
def buy_until_sold_out(box_office):
    seats = []
    try:
        while True:
            seats.append(ray.get(box_office.sell.remote()))
    except SoldOut:  # Raised in the actor's process, and caught here as itself.
        return seats


ray.init()
box_office = BoxOffice.remote(SEATS)
purchases = ray.get([buy_until_sold_out.remote(box_office) for _ in range(2)])

assert sorted(seat for seats in purchases for seat in seats) == list(range(SEATS))
for buyer, seats in enumerate(purchases):
    print(f"buyer {buyer} got {len(seats)} seats")
