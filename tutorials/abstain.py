# %% [markdown]
# # A text classifier that abstains
#
# Fine-tune a pretrained MiniLM on requests that are put together from phrases, and let it decline
# the ones it is unsure of. Run this with `python -m tutorials.abstain`; it downloads the model.

# %%
import itertools
import os
import random
from pathlib import Path

import torch
import transformers

from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift, predict
from pyro_empatch.diagnostics import plot_risk_coverage, unfamiliar_auroc
from pyro_empatch.prediction import Conformal

NAME = "sentence-transformers/all-MiniLM-L6-v2"
torch.manual_seed(0)
random.seed(0)
if os.environ.get("SHORT"):
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=384, intermediate_size=8, num_labels=3, **sizes)
    net = transformers.BertForSequenceClassification(config)
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=3)

# %% [markdown]
# Three desks take the requests. Those about "my booking" or "my order" could be for any of them.

# %%
DESKS = [
    ["my flight", "a train ticket", "the hotel", "my seat", "the ferry"],
    ["my invoice", "a refund", "the card payment", "my balance", "the fee"],
    ["my parcel", "the courier", "a lost package", "the delivery", "my pickup"],
]
OPENINGS = ["help me with", "i am calling about", "what happened to", "please check", "any news of"]
ENDINGS = ["", "today", "please", "right now", "from last week"]
requests = [
    (f"{opening} {topic} {ending}", desk)
    for desk, topics in enumerate(DESKS)
    for opening, topic, ending in itertools.product(
        OPENINGS, [*topics, "my booking", "my order"], ENDINGS
    )
]
random.shuffle(requests)


def encode(pairs):
    texts, labels = zip(*pairs, strict=True)
    return {
        **tokenizer(list(texts), padding=True, return_tensors="pt"),
        "labels": torch.tensor(labels),
    }


train, held, spare, test = (
    encode(requests[a:b]) for a, b in itertools.pairwise([0, 225, 325, 425, 525])
)

# %% [markdown]
# The prior is centred on the pretrained weights. The held-out rows set the spread and temperature.

# %%
model = lift(net, "categorical", num_data=225)
guide = EnsemblePatchGuide(model)
fit(model, guide, train, epochs=4, lr=3e-4, batch_size=16, holdout=held)
print(evaluate(model, guide, test))

# %% [markdown]
# Sets that hold the right desk for 95% of requests, from rows that nothing else has used. Answer
# where the set is one desk, and hand the rest to a person.

# %%
prediction = predict(model, guide, test)
sets = Conformal(predict(model, guide, spare), spare["labels"]).sets(prediction, 0.95)
answered, right = sets.sum(1) == 1, prediction.mean.argmax(1) == test["labels"]
print(
    f"Answered {answered.float().mean():.0%}, of which {right[answered].float().mean():.0%} "
    "rightly."
)

others = encode(
    [(f"{o} {topic}", 0) for o in OPENINGS for topic in ("the weather", "my cat", "jazz")]
)
print("AUROC for other topics:", unfamiliar_auroc(prediction, predict(model, guide, others)))
Path("output").mkdir(exist_ok=True)
plot_risk_coverage(prediction, test["labels"]).figure.savefig("output/abstain.png")
