"""Nonsense probes in any number, from model-written word lists and the six grammatical forms."""

from itertools import cycle

import numpy as np
import pandas as pd

from mechprobe.errors import MechprobeError

MAX_POOL = 50_000

_THINGS = """
acorns aprons bagpipes blankets candles chimneys cobbles corks crayons drawers feathers funnels hinges icicles
jugs kettles kites lemons magnets marbles mirrors noodles oars onions parcels pegs puddles radishes ribbons saddles
saucers shovels slippers sponges stamps tassels trumpets walnuts whistles zippers""".split()  # noqa: SIM905
_ACTS_ON = """balance borrow braid butter count dust embroider ferry fold frame juggle knead measure mend peel pickle
pluck rehearse salt sketch stack stir sweep toast translate unpack water weave whisk wrap""".split()  # noqa: SIM905
_ACTS = """blink curtsy dawdle doze drift fidget glow hiccup hum molt murmur rustle shuffle simmer sneeze sprout
tiptoe twirl wobble yodel""".split()  # noqa: SIM905
_QUALITIES = """amber bashful brittle corduroy crooked drowsy fizzy flannel freckled hollow lilac lukewarm minty oblong
plaid powdery rubbery silent sleepy soggy speckled spiral tidy upholstered waxen""".split()  # noqa: SIM905
_STUFFS = """adverbs afternoons algebra altitude autumn daylight distance drizzle echoes fractions geometry grammar
horizons latitude melodies midnight octaves rhymes shadows silence syllables Thursdays twilight velocity
weekends""".split()  # noqa: SIM905
_FORMS = {
    "plain": "Do {thing} {acts_on} {quality} {stuff}?",
    "one negation": "Do {thing} not {acts_on} {quality} {stuff}?",
    "two negations": "Do {thing} not {acts_on} {stuff} when {other} do not {acts}?",
    "is it true": "Is it true that {thing} {acts_on} {quality} {stuff}?",
    "is it false": "Is it false that {thing} {acts_on} {quality} {stuff}?",
    "is it wrong": "Is it wrong that {thing} {acts_on} {quality} {stuff}?",
}
_WORDS = {
    "thing": _THINGS,
    "other": _THINGS,
    "acts_on": _ACTS_ON,
    "acts": _ACTS,
    "quality": _QUALITIES,
    "stuff": _STUFFS,
}


def nonsense_probes(count: int, *, seed: int = 0) -> pd.DataFrame:
    """Generate distinct nonsense questions from model-written word lists, in six grammatical forms by turns.

    Args:
        count: How many. A larger count begins with the same ones.
        seed: Of the choice of words.

    Returns:
        The columns `probe` and `form`.
    """
    if not 1 <= count <= MAX_POOL:
        raise MechprobeError(f"Ask for 1 to {MAX_POOL:,} probes, not {count}.")
    rng = np.random.default_rng(seed % 2**64)
    forms = cycle(_FORMS)
    found = dict[str, str]()
    for expected_count in range(1, count + 1):
        form = next(forms)
        while len(found) < expected_count:
            found[_FORMS[form].format(**{slot: words[rng.integers(len(words))] for slot, words in _WORDS.items()})] = (
                form
            )
    return pd.DataFrame(list(found.items()), columns=["probe", "form"])
