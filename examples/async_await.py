"""asyncio: await references like any future, and let one actor serve many calls at once."""

import asyncio

import ray

PLAYERS = ["Ada", "Grace", "Linus", "Guido"]


@ray.remote
class Lobby:
    """An actor with `async` methods takes its next call whenever one awaits."""

    def __init__(self, size):
        self.size = size
        self.players = []
        self.full = asyncio.Event()

    async def join(self, player):
        self.players.append(player)
        if len(self.players) == self.size:
            self.full.set()
        await self.full.wait()
        return sorted(set(self.players) - {player})


async def play(lobby, player):
    opponents = await lobby.join.remote(player)
    print(f"{player} plays against {', '.join(opponents)}")
    return opponents


async def main():
    lobby = Lobby.remote(len(PLAYERS))
    games = await asyncio.gather(*(play(lobby, player) for player in PLAYERS))
    assert all(len(opponents) == len(PLAYERS) - 1 for opponents in games)


ray.init()
asyncio.run(main())
