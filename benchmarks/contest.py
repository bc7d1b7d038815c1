"""Times jaxens and its peers at one piece of work, taking turns."""

import time
from collections.abc import Callable
from typing import NamedTuple

from common import timed

OURS = "jaxens"
# After two turns each, a contest that has taken this many seconds ends.
ENOUGH_SECONDS = 12


class Contest(NamedTuple):
    """`runs` has a function for each library, which makes `n_calls` calls. `loss_of(name, result)` judges its result.

    With `compile_ours`, the work is so long that each library runs it once.
    """

    runs: dict[str, Callable]
    loss_of: Callable | None = None
    n_calls: int = 1
    compile_ours: Callable | None = None


class Outcome(NamedTuple):
    """`seconds` are each library's best."""

    seconds: dict[str, float]
    losses: dict[str, float]
    compile_seconds: float

    @property
    def peers(self):
        """The fastest first."""
        return sorted(set(self.seconds) - {OURS}, key=self.seconds.get)

    @property
    def ratio(self):
        return self.seconds[OURS] / self.seconds[self.peers[0]] if self.peers else None

    @property
    def loss_ratio(self):
        return self.losses[OURS] / self.losses[self.peers[0]] if self.peers and self.losses else None


def hold(contest, repeats):
    """A peer that takes over a second, and half as long again as the fastest peer, gets no further turn."""
    _, first = timed(contest.compile_ours or contest.runs[OURS])
    best, results, running, start = {}, {}, list(contest.runs), time.perf_counter()
    for turn in range(1 if contest.compile_ours else repeats):
        if turn >= 2 and time.perf_counter() - start > ENOUGH_SECONDS:
            break
        for name in running:
            time.sleep(0.02)  # the last library's threads spin for a while
            results[name], seconds = timed(contest.runs[name])
            best[name] = min(seconds, best.get(name, seconds))
        fastest = min((best[name] for name in running if name != OURS), default=0)
        running = [name for name in running if name == OURS or best[name] < max(1.5 * fastest, 1)]
    losses = {name: float(contest.loss_of(name, results[name])) for name in results} if contest.loss_of else {}
    extra = first if contest.compile_ours else max(first - best[OURS], 0)
    return Outcome({name: seconds / contest.n_calls for name, seconds in best.items()}, losses, extra)
