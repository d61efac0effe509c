"""Runs an evaluation's circuits on its pairs, and keeps what it finds in the run's folder."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from circuitjax.passes import verdicts
from circuitjax.passes.loop import State
from circuitjax.passes.patcher import Patcher
from circuitjax.passes.sweep import sweep
from circuitjax.passes.tree_sweep import distinct_rows
from circuitjax.runs.folder import STATE, Run
from circuitjax.tasks.task import Example

# A team has at least this many pairs, so that its batches keep a device busy.
_LEAST_IN_A_TEAM = 16
# The most random circuits of the reported one's size. Every team must have one to run.
MOST_TEAMS = 10


def in_teams(
    tested: Patcher, choosing: Sequence[Example], num_random: int, seed: int
) -> tuple[Patcher, Patcher]:
    """The patchers of the tested pairs, and of those that choose a circuit's size.

    The tested pairs are in teams, which share out the random circuits, and the others are team -1.
    The two are one patcher, with one set of kernels, unless each set needs means of its own.
    """
    pairs, count = tested.pairs, len(tested.pairs.examples)
    n_teams = max(1, min(num_random, MOST_TEAMS, count // _LEAST_IN_A_TEAM))
    teams = (np.random.default_rng(seed).permutation(count) % n_teams).tolist()

    def of(examples: Sequence[Example], teams: list[int]) -> Patcher:
        own = dataclasses.replace(pairs, examples=examples, teams=teams).placed(tested.parts.places)
        return dataclasses.replace(tested, pairs=own)

    if pairs.groups and choosing:
        return of(pairs.examples, teams), of(choosing, [-1] * len(choosing))
    both = of((*pairs.examples, *choosing), teams + [-1] * len(choosing))
    return both, both


@dataclasses.dataclass(frozen=True)
class Trials:
    """The patchers are from `in_teams`. Each set of masks has a name, under which it is saved."""

    patcher: Patcher
    chooser: Patcher
    run: Run

    @functools.cached_property
    def _teams(self) -> np.ndarray:
        return np.array(self.patcher.pairs.teams)

    def test(
        self, name: str, masks: Sequence[np.ndarray], draws: Sequence[int] | None = None
    ) -> np.ndarray:
        """The metric [masks, tested pairs].

        A mask whose number in `draws` is not -1 belongs to that random draw. Only one team runs it,
        and it is NaN for the others.
        """
        teams_B = self._teams[self._teams >= 0]
        draws_M1 = np.array([-1] * len(masks) if draws is None else draws)[:, None]
        wanted_MB = (draws_M1 < 0) | (draws_M1 % (teams_B.max() + 1) == teams_B)
        return self._values(self.patcher, name, masks, wanted_MB)

    def choose(self, name: str, mask: np.ndarray) -> float:
        """The mean metric on the pairs that choose a circuit's size."""
        chooses_B = np.array(self.chooser.pairs.teams) < 0
        return self._values(self.chooser, name, [mask], chooses_B[None])[0, chooses_B].mean()

    def judge(self, name: str, masks: Sequence[np.ndarray]) -> State:
        """The fields of `Outcomes` on the tested pairs."""
        problem = self.patcher, np.stack(masks), self.run / STATE, int((self._teams >= 0).sum())
        return (self.run / "values").once(name, lambda: verdicts.by_masked_pass(*problem))

    def _values(
        self, patcher: Patcher, name: str, masks: Sequence[np.ndarray], wanted_MB: np.ndarray
    ) -> np.ndarray:
        """Equal masks are run once."""

        def values() -> State:
            first, original = distinct_rows(masks)
            distinct_MB = np.zeros((len(first), wanted_MB.shape[1]), bool)
            np.logical_or.at(distinct_MB, original, wanted_MB)
            loop = sweep(name, patcher, lambda i: masks[first[i]], len(first), distinct_MB)
            return {"values": (self.run / STATE).run(loop)["values"][original]}

        found_MB = (self.run / "values").once(name, values)["values"].astype(np.float64)
        return np.where(wanted_MB, found_MB, np.nan)
