"""transformers' ViT-Base against a port to plain functions, with one projection for q, k and v."""

import torch
from torch.nn import functional as F
from transformers import ViTForImageClassification

BUGS = "eps", "gelu", "scale"


def prepare():
    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    return model, torch.randn(1, 3, 224, 224)


def reference(model, pixels):
    return model(pixels).logits


def norm(x, layer, bug):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    spread = variance + 1e-12
    if bug == "eps":
        spread = variance + 1e-5  # bug: eps
    return centred / spread.sqrt() * layer.weight + layer.bias


def dense(x, layer):
    return x @ layer.weight.T + layer.bias


def attend(x, projections, bug):
    weight = torch.cat([each.weight for each in projections])
    bias = torch.cat([each.bias for each in projections])
    q, k, v = F.linear(x, weight, bias).unflatten(-1, (3, 12, 64)).permute(2, 0, 3, 1, 4)
    scores = q @ k.mT / 8
    if bug == "scale":
        scores = q @ k.mT / 768**0.5  # bug: scale
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2)


def block(x, layer, bug):
    *projections, out, up, down = (m for m in layer.modules() if isinstance(m, torch.nn.Linear))
    x = x + dense(attend(norm(x, layer.layernorm_before, bug), projections, bug), out)
    wide = dense(norm(x, layer.layernorm_after, bug), up)
    if bug == "gelu":
        return x + dense(wide * torch.sigmoid(1.702 * wide), down)  # bug: gelu
    return x + dense(F.gelu(wide), down)


def candidate(model, pixels, bug=None):
    embeddings = model.vit.embeddings
    projection = embeddings.patch_embeddings.projection
    patches = F.unfold(pixels, 16, stride=16).mT @ projection.weight.flatten(1).T + projection.bias
    x = torch.cat([embeddings.cls_token, patches], 1) + embeddings.position_embeddings
    for layer in (each for each in model.modules() if hasattr(each, "layernorm_before")):
        x = block(x, layer, bug)
    return dense(norm(x, model.vit.layernorm, bug)[:, 0], model.classifier)
