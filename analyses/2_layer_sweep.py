# %% [markdown]
# # A layer sweep for any pair of prompts
# At which layers do two system prompts differ along one direction, on questions that it was not fitted on?

# %%
import mechprobe as mp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = {"cheerful": "You see the bright side of everything.", "gloomy": "You see the dark side of everything."}

model = mp.load(MODEL)
questions = [question.question for question in mp.Study.load().questions]


def chats(system, questions):
    return [[{"role": "system", "content": system}, {"role": "user", "content": text}] for text in questions]


# %% [markdown]
# ## Fit on some questions

# %%
vector = mp.contrast(model, *(chats(system, questions[::8]) for system in PROMPTS.values()))
print(vector.to_frame().round(3))

# %% [markdown]
# ## Read on others
# The fitted means sit at +1 and -1. New questions can shift both curves, so look at their difference too: where it
# stays near 2, the direction carries over.

# %%
readouts = {"projection": mp.Projection(vector)}
curves = {name: model.read(chats(system, questions[4::8]), readouts)["projection"] for name, system in PROMPTS.items()}
first, second = curves.values()
mp.figures.layers(curves | {"gap": first - second}, title="Held-out questions along the fitted direction").show()
