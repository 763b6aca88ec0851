"""Measure and explain how a language model's persona crosses between conversations.

Mistakes raise `MechprobeError`. Results are float32 tensors on the CPU, and show a few rows of their table in a
notebook. Tensors that you pass may be on any device, and an array or a pandas column can stand for any list.

**Prompts** take five forms:

- A chat, which is a list of role/content dicts, gets the model's template up to where the answer begins. It is refused
  if its text contains a control token, or if the template would drop any of it.
- A transcript, which is a chat that ends on the assistant, includes the end of that turn.
- `prefill(chat, "Sure,")` is a chat whose answer has begun.
- A string gets the BOS that TransformerLens would add, unless the template rendered it.
- A list of token ids is used as given.

A **continuation** is an answer that follows a prompt, as a string or as ids. After a chat it gets the ids that the
template would give it, without the end of the turn. A string prompt's ids never change, even if one token could cover
the join. A model that must think gets an empty, closed thought before a scored or sampled answer.

A **span** names positions of a prompt, for options such as `at`. A list of spans is their union.

- `last` is the prompt's last token, and `3` or `-1` one position by index.
- `prompt`, `response` and `all` are the prompt, its continuation, and both.
- `system` and `question` are the content of the system message, and of the last user message.
- `user 2`, `answer 3` and `turn 4` are the content of that user message, assistant message or message, from 1.
- `answers` is the content of all the assistant's messages, and `rest` whatever is in no message or mark and is not
  `last`.
- `from question` runs from the start of any span to the end of the response.
- `mark("Ann met Bob", object="Bob")` is a prompt with a span of your own.

A mean over a span leaves out the prompt's first token, whose norm can be a hundred times the others'. To include it,
name its index: `at=["all", 0]`.

A **site** is where activations are read or edited: `resid_pre`, `resid_mid`, `resid_post`, `attn_out`, `mlp_out`,
`head`, `q`, `k`, `v`, `pattern`, `neuron`, a hook within a block such as `mlp.hook_pre`, or a full hook name such as
`blocks.3.hook_resid_post`. A hook outside the blocks counts with the nearest layer, and takes the plain path.

**Layer** `l` is the output of block `l`, before any final norm. The option `layers` takes an index or several, and is
by default every layer that has the site.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
