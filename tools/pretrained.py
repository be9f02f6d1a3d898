"""Pretrained models with small seeded inputs. For the tests and the benchmarks."""

import torch
import transformers

from opdiff._devices.targets import parse_target
from opdiff._run.job import Job

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _tokens():
    return {"input_ids": torch.randint(1000, 5000, (1, 24))}


def _padded_tokens():
    mask = torch.ones(2, 16, dtype=torch.long)
    mask[1, 11:] = 0
    return {"input_ids": torch.randint(1000, 5000, (2, 16)), "attention_mask": mask}


def _image():
    return {"pixel_values": torch.randn(1, 3, 64, 64)}


MODELS = {
    "distilgpt2": ("distilbert/distilgpt2", _tokens),
    "distilbert": ("distilbert/distilbert-base-uncased", _padded_tokens),
    "t5": ("google-t5/t5-small", _tokens),
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", _tokens),
    "resnet-50": ("microsoft/resnet-50", _image),
    "dinov2": ("facebook/dinov2-small", _image),
    "wav2vec2": ("facebook/wav2vec2-base-960h", lambda: {"input_values": torch.randn(1, 6400)}),
}


def builder(key, attention="eager", layers=None):
    """A function for `opdiff.run`. `layers` keeps only the first few of a transformer's."""
    name, inputs = MODELS[key]

    def build():
        options = {} if key == "resnet-50" else {"attn_implementation": attention}
        if layers and key != "resnet-50":
            options["num_hidden_layers"] = layers
        loader = transformers.T5EncoderModel if key == "t5" else transformers.AutoModel
        model = loader.from_pretrained(name, dtype=torch.float32, **options).eval()
        torch.manual_seed(1)
        return model, (), inputs()

    return build


def record(build, target, path):
    """Forward and backward, in this process, so that a fault can be planted around the call."""
    Job(
        build, parse_target(target), path, overwrite=True, backward=True, cotangent="random"
    ).record()
    return path
