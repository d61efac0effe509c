"""CopyColors: a question that states a colour, then asks for it among four choices."""

import itertools
import random
from collections.abc import Iterator

from circuitjax.tasks import choices
from circuitjax.tasks.pairs import Pair
from circuitjax.tasks.problems import Problems, shuffled_product

_THINGS = {
    "red": "cherries, strawberries, tomatoes, rubies, fire engines, stop signs, poppies",
    "orange": "carrots, pumpkins, tangerines, apricots, traffic cones, basketballs, goldfish",
    "yellow": "bananas, lemons, sunflowers, daffodils, canaries, egg yolks, buttercups",
    "green": "cucumbers, limes, peas, emeralds, frogs, ferns, pine needles",
    "blue": "sapphires, blueberries, jeans, oceans, cornflowers, clear skies, lagoons",
    "purple": "eggplants, plums, amethysts, lilacs, violets, grapes, irises",
    "pink": "flamingos, pigs, tongues, cherry blossoms, shrimps, erasers, peonies",
    "brown": "coconuts, walnuts, acorns, beavers, coffee beans, chestnuts, violins",
    "black": "crows, ravens, tires, panthers, tuxedos, bats, top hats",
    "white": "swans, pearls, snowflakes, polar bears, teeth, doves, marshmallows",
    "gray": "elephants, dolphins, storm clouds, rhinos, pigeons, koalas, pebbles",
}
_CHOICES = 4


def problems(rng: random.Random, counterfactual: str | None) -> Problems:
    """Questions about everyday things. Each four in a row have their answers at A, B, C and D."""
    kind = counterfactual or choices.DEFAULT
    facts = [(thing, color) for color, things in _THINGS.items() for thing in things.split(", ")]
    wrongs = list(itertools.permutations(range(len(_THINGS) - 1), _CHOICES - 1))

    def candidates(index: int, fact: tuple[str, str], wrong: tuple[int, ...]) -> Iterator[Pair]:
        thing, color = fact
        others = [other for other in _THINGS if other != color]
        colors = [others[place] for place in wrong]
        colors.insert(index % _CHOICES, color)
        question = f"{thing.capitalize()} are {color}. What color are {thing}?"
        return choices.candidates(question, colors, index % _CHOICES, kind, rng)

    pairs = (candidates(i, *parts) for i, parts in enumerate(shuffled_product(rng, facts, wrongs)))
    return Problems(len(facts) * len(wrongs), enumerate(pairs, 1), counterfactual=kind)
