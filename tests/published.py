"""Published values on GPT-2 small, which tests compare with.

The prompts and the recoveries are the stored inputs and outputs of TransformerLens's activation-patching demo
(demos/Activation_Patching_in_TL_Demo.ipynb at commit 4cd36aa; MIT licence). The heads are those of Wang et al.,
"Interpretability in the Wild".
"""

_SENTENCES = [
    ("When John and Mary went to the shops, {} gave the bag to", "John", "Mary"),
    ("When Tom and James went to the park, {} gave the ball to", "James", "Tom"),
    ("When Dan and Sid went to the shops, {} gave an apple to", "Sid", "Dan"),
    ("After Martin and Amy went to the park, {} gave a drink to", "Amy", "Martin"),
]
_CASES = [(text, *names[::step]) for text, *names in _SENTENCES for step in (1, -1)]
CLEAN = [text.format(subject) for text, subject, _ in _CASES]
CORRUPTED = [text.format(other) for text, _, other in _CASES]
ANSWERS = [f" {other}" for *_, other in _CASES], [f" {subject}" for _, subject, _ in _CASES]  # correct, incorrect

CLEAN_LOGIT_DIFFERENCE = 3.5519
# Of patching resid_pre, by layer: at the repeated name (position 10), the token after it, and the last token.
RECOVERY_POSITIONS = [10, 11, 14]
RECOVERIES = {
    4: [0.9949, 0.0054, -0.0016],
    7: [0.9228, 0.0513, 0.0170],
    8: [0.6565, 0.0239, 0.3187],
    9: [0.0273, 0.0314, 0.9384],
    11: [-0.0057, 0.0143, 0.9914],
}

NAME_MOVERS = [(9, 9), (9, 6), (10, 0)]
NEGATIVE_NAME_MOVERS = [(10, 7), (11, 10)]
S_INHIBITION_HEADS = [(7, 3), (7, 9), (8, 6), (8, 10)]
