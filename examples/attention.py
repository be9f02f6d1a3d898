"""One training step through float16 causal attention, written by hand or fused.

opdiff record -o by_hand.h5 examples/attention.py
opdiff record -o fused.h5 examples/attention.py --fused
opdiff compare by_hand.h5 fused.h5
"""

import argparse
import math

import torch
import torch.nn.functional as F

BATCH, HEADS, LENGTH, WIDTH = 8, 8, 512, 64


def attention_by_hand(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    scores = q @ k.transpose(-2, -1) / math.sqrt(WIDTH)
    mask = torch.full((LENGTH, LENGTH), -math.inf, dtype=q.dtype, device=q.device).triu(1)
    weights = torch.softmax(scores + mask, dim=-1, dtype=torch.float32).to(q.dtype)
    return weights @ v


def attention_fused(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="One training step through causal attention.")
    parser.add_argument("--fused", action="store_true", help="use scaled_dot_product_attention")
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")
    options = parser.parse_args()

    # Drawn on the CPU, so that every device starts from the same numbers.
    torch.manual_seed(0)
    drawn = torch.normal(0.0, 0.1, (3, BATCH, HEADS, LENGTH, WIDTH), device="cpu")
    q, k, v = (part.to(options.device, torch.float16).requires_grad_() for part in drawn)
    labels = torch.randint(WIDTH, (BATCH * HEADS * LENGTH,), device="cpu").to(options.device)
    optimizer = torch.optim.SGD([q, k, v], lr=1.1)

    attention = attention_fused if options.fused else attention_by_hand
    output = attention(q, k, v)
    # Summed, in float32: in float16 the loss would overflow, and a mean's gradients underflow.
    loss = F.cross_entropy(output.float().reshape(-1, WIDTH), labels, reduction="sum")
    loss.backward()
    optimizer.step()
    print(f"loss per position {loss.item() / len(labels):.4f}")


if __name__ == "__main__":
    main()
