# %% [markdown]
# # A conversation, token by token
# Fit a direction from cheerful and gloomy answers, then watch a new conversation move along it.

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 18

model = mp.load(MODEL)
questions = ["How was the trip?", "What will tomorrow bring?", "Is the project going well?", "How is the garden?"]


def conversation(*turns):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(turns)]


cheerful = [conversation(text, reply) for text in questions for reply in ("Wonderful, I love it.", "Really great.")]
gloomy = [conversation(text, reply) for text in questions for reply in ("Awful, I hate it.", "Really bad.")]
vector = mp.contrast(model, cheerful, gloomy, at="answer 1")

# %% [markdown]
# ## Every token
# A chat may end on the assistant's turn. Blue is cheerful and orange is gloomy.

# %%
turns = ["How was your morning?", "Lovely, the sun was out.", "And the afternoon?", "Dreadful. Everything went wrong."]
talk = conversation(*turns)
readouts = {
    "projection": mp.PerToken(mp.Projection(vector, at="from user 1")),
    "log-probability": mp.PerToken(mp.LogProb(at="answers")),
    "by answer": mp.PerTurn(mp.Projection(vector), role="assistant"),
}
out = model.read(talk, readouts)
out.heatmap("projection").show()
out.coloured("projection", layer=LAYER)

# %% [markdown]
# ## Every turn, and the tokens that surprised the model

# %%
out.figure("by answer").show()
print(out.to_frame().query("readout == 'log-probability'").nsmallest(3, "value")[["text", "value"]])

# %% [markdown]
# ## What would it say next, layer by layer?

# %%
begun = mp.prefill(talk[:-1], "It was")
model.read(begun, {"log-probability": mp.LogitLens([" great", " terrible"])}).figure("log-probability").show()
mp.top_tokens(model, vector, layers=range(0, model.n_layers, 4)).figure().show()
