# %% [markdown]
# # From a model hub to ONNX Runtime
#
# Give a pretrained sentiment classifier calibrated probabilities, conformal sets and an alarm for
# strange inputs, and serve all three from one ONNX file. Run this with `python -m tutorials.serve`;
# it downloads the model, and needs `onnxscript` and `onnxruntime`.

# %%
import os
import random
from pathlib import Path
from pydoc_data.topics import topics

import onnxruntime
import torch
import transformers

from pyro_empatch import export, predict, retrofit, save
from pyro_empatch.prediction import Conformal

NAME, FOLDER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", Path("output")
torch.manual_seed(0)
random.seed(0)
if os.environ.get("SHORT"):
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"dim": 8, "hidden_dim": 8, "n_layers": 1, "n_heads": 1, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(vocab_size=384, **sizes)
    net = transformers.DistilBertForSequenceClassification(config)
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    net = transformers.AutoModelForSequenceClassification.from_pretrained(NAME)

# %% [markdown]
# These reviews are put together from phrases, and stand for your own. Each has two remarks, and the
# label of one of them, so a mixed review could go either way.

# %%
PARTS = [
    "the plot",
    "the acting",
    "the music",
    "the ending",
    "the dialogue",
    "the pace",
    "the cast",
]
HEDGES = ["", "rather ", "often ", "at times ", "mostly ", "really "]
REMARKS = [
    ["dull", "clumsy", "tiresome", "flat", "a mess", "forgettable", "hard to follow"],
    ["gripping", "lovely", "sharp", "moving", "a delight", "fresh", "well judged"],
]


def review():
    first = random.randrange(2)
    moods = first, first if random.random() < 0.6 else 1 - first
    remarks = (
        f"{part} is {random.choice(HEDGES)}{random.choice(REMARKS[mood])}"
        for part, mood in zip(random.sample(PARTS, 2), moods, strict=True)
    )
    return "; ".join(remarks), random.choice(moods)


def encode(texts):
    return dict(tokenizer(list(texts), padding=True, return_tensors="pt"))


def rows(count):
    texts, labels = zip(*(review() for _ in range(count)), strict=True)
    return encode(texts), torch.tensor(labels)


inputs, held, calibration, (test_x, test_y) = rows(300)[0], rows(400), rows(400), rows(600)
lines = [line.strip()[:60] for line in topics["specialnames"].splitlines() if len(line) > 50]
strange = encode(lines[:100])

# %% [markdown]
# The model's own training rows are not needed: the GGN takes inputs without labels. Labelled rows
# set the temperature and what is familiar. Conformal sets need others, which the fit has not seen.

# %%
model, guide = retrofit(net, "categorical", inputs, holdout=held, sites="output")
conformal = Conformal(predict(model, guide, calibration[0]), calibration[1], allow_empty=False)
print(f"A class is in the 90% set from a probability of {conformal.thresholds(0.9):.2f}.")
save(FOLDER / "sentiment.safetensors", model, guide)
conformal.save(FOLDER / "sentiment-sets.safetensors")

served = export(model, guide, unfamiliarity=True, conformal=conformal, prob=0.9)
served.save_onnx(FOLDER / "sentiment.onnx", encode(["a fine film", "not one for me, I fear"]))

# %% [markdown]
# The service needs only ONNX Runtime and the tokeniser. Check the file itself, on new rows.

# %%
session = onnxruntime.InferenceSession(FOLDER / "sentiment.onnx")


def serve(tokens):
    names = ["mean", "unfamiliarity", "sets"]
    outputs = session.run(names, {name: part.numpy() for name, part in tokens.items()})
    return map(torch.from_numpy, outputs)


(probabilities, unfamiliarity, sets), (_, of_strange, _) = serve(test_x), serve(strange)
covered, both = sets[range(len(test_y)), test_y].float().mean(), sets.all(1).float().mean()
print(f"The sets hold {covered:.0%} of the labels, and {both:.0%} of them have both classes.")
alarms, caught = ((scores > 0.95).float().mean() for scores in (unfamiliarity, of_strange))
print(f"Flagged {alarms:.0%} of new reviews, and {caught:.0%} of lines from Python's manual.")
difference = (probabilities - predict(model, guide, test_x).mean).abs().max()
print(f"The file's probabilities are within {difference:.0e} of predict's.")
