"""Pretrained models with small seeded inputs. For the tests and the benchmarks."""

import copy
import functools

import torch
import transformers

from opdiff._devices.targets import parse_target
from opdiff._run.job import Job

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

VOCABULARY_USED = 5000


def _tokens():
    return {"input_ids": torch.randint(1000, VOCABULARY_USED, (1, 24))}


def _padded_tokens():
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 11:] = 0
    return {"input_ids": torch.randint(1000, VOCABULARY_USED, (2, 16)), "attention_mask": mask}


def _image():
    return {"pixel_values": torch.randn(1, 3, 64, 64)}


def _speech():
    return {"input_values": torch.randn(1, 6400)}


MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", _tokens),
    "distilbert": ("distilbert/distilbert-base-uncased", _padded_tokens),
    "t5": ("google-t5/t5-small", _tokens),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", _tokens),
    "resnet-50": ("microsoft/resnet-50", _image),
    "dinov2": ("facebook/dinov2-small", _image),
    "wav2vec2": ("facebook/wav2vec2-base-960h", _speech),
}
# Only for the benchmark of compiled code.
CHECKPOINTS = MODELS | {"resnet-18": ("microsoft/resnet-18", _image)}


@functools.lru_cache(2)
def _load(key, attention, layers):
    options = {} if key.startswith("resnet") else {"attn_implementation": attention}
    if layers and not key.startswith("resnet"):
        options["num_layers" if key == "t5" else "num_hidden_layers"] = layers
    loader = transformers.T5EncoderModel if key == "t5" else transformers.AutoModel
    torch.manual_seed(0)  # for the few weights that a checkpoint lacks
    model = loader.from_pretrained(CHECKPOINTS[key][0], dtype=torch.float32, **options).eval()
    if layers and model.main_input_name == "input_ids":
        model.resize_token_embeddings(VOCABULARY_USED)
    return model


def builder(key, attention="eager", layers=None, seed=1):
    """`layers` keeps only a transformer's first few, and only the vocabulary that is used."""

    def build():
        model = copy.deepcopy(_load(key, attention, layers))
        torch.manual_seed(seed)
        return model, (), CHECKPOINTS[key][1]()

    return build


def record(build, target, path):
    """Forward and backward, in this process, so that a fault can be planted around the call."""
    Job(build, parse_target(target), path, True, backward=True, cotangent="random").record()
    return path
