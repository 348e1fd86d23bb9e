# %% [markdown]
# # Language models
#
# Fine-tune distilgpt2, with LoRA, and t5-small on lines of Python's own manual, and generate from
# single draws. Run this with `python -m tutorials.language_model`; it downloads the models.

# %%
import os
from pydoc_data.topics import topics

import peft
import torch
import transformers

from pyro_empatch import EnsemblePatchGuide, evaluate, fit, lift
from pyro_empatch.prediction import sample_network

SHORT = bool(os.environ.get("SHORT"))
torch.manual_seed(0)
lines = [
    line for line in topics["specialnames"].splitlines() if line[:1].isalpha() and len(line) > 50
]
lines, test_lines = lines[:48], lines[48:56]


def tune(net, encode, lr=1e-4):
    """Each batch is padded to its own length, and its padding has the label −100."""
    train, test = [encode(lines[i : i + 8]) for i in range(0, 48, 8)], encode(test_lines)
    with torch.no_grad():
        print(f"The network's own loss: {net.eval()(**test).loss:.3f}")
    model = lift(net, "categorical", num_data=len(lines))
    print(
        "Our NLL for the same weights: "
        f"{evaluate(model, EnsemblePatchGuide.map(model), test)['nll']:.3f}"
    )
    guide = EnsemblePatchGuide(model)
    fit(model, guide, train, epochs=1, lr=lr)
    print(f"After fine-tuning: {evaluate(model, guide, test)['nll']:.3f}")
    return model, guide


# %% [markdown]
# A causal model. As in Hugging Face's own loss, `labels` are the inputs, and are shifted for you.
# PEFT freezes the model and adds LoRA's matrices, which `lift` takes as they are.
# %%
if SHORT:
    tokenizer = transformers.ByT5Tokenizer()
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=384, **sizes))
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def continuing(texts):
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.where(batch.attention_mask > 0, -100)}


lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
model, guide = tune(peft.get_peft_model(net, lora), continuing, lr=1e-3)
prompt = tokenizer("When a class is created,", return_tensors="pt")
for component in range(2):
    made = sample_network(model, guide, component=component).generate(**prompt, max_new_tokens=12)
    print(tokenizer.decode(made[0]))

# %% [markdown]
# An encoder-decoder, which learns to finish each line. The decoder's inputs come from `labels`.

# %%
if SHORT:
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    config = transformers.T5Config(vocab_size=384, decoder_start_token_id=0, **sizes)
    net = transformers.T5ForConditionalGeneration(config)
else:
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    net = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")


def finishing(texts):
    halves = [" ".join(t.split()[:5]) for t in texts], [" ".join(t.split()[5:]) for t in texts]
    batch, ends = (tokenizer(half, padding=True, return_tensors="pt") for half in halves)
    return {**batch, "labels": ends.input_ids.where(ends.attention_mask > 0, -100)}


model, guide = tune(net, finishing)
made = sample_network(model, guide).generate(
    finishing(test_lines)["input_ids"][:1], max_new_tokens=12
)
print(tokenizer.decode(made[0], skip_special_tokens=True))
