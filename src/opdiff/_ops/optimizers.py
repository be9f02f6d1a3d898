"""Formulas for fused optimizers. Like the ops, they write to their arguments."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def _gradients(options: dict[str, Any]) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each member's place, parameter and direction of ascent. An overflow skips the step."""
    if options["found_inf"] is not None and options["found_inf"].item() == 1:
        return
    for place, (parameter, grad) in enumerate(zip(options["self"], options["grads"], strict=True)):
        if options["grad_scale"] is not None:
            grad.div_(options["grad_scale"].item())
        yield place, parameter, -grad if options["maximize"] else grad


def _adam_direction(
    grad: Tensor,
    moments: tuple[Tensor, Tensor, Tensor | None],
    betas: tuple[float, float],
    powers: tuple[float, float],
    eps: float,
) -> Tensor:
    first, second, largest = moments
    first.copy_(betas[0] * first + (1 - betas[0]) * grad)
    second.copy_(betas[1] * second + (1 - betas[1]) * grad * grad)
    if largest is not None:
        second = largest.copy_(largest.maximum(second))
    return first / (1 - powers[0]) / ((second / (1 - powers[1])).sqrt() + eps)


def _adam(is_decoupled: bool, /, lr: float, weight_decay: float, **options: Any) -> None:
    betas = options["beta1"], options["beta2"]
    for at, parameter, grad in _gradients(options):
        if is_decoupled:
            parameter.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * parameter
        step = options["state_steps"][at].item()
        largest = options["max_exp_avg_sqs"][at] if options["amsgrad"] else None
        moments = options["exp_avgs"][at], options["exp_avg_sqs"][at], largest
        powers = betas[0] ** step, betas[1] ** step
        parameter.sub_(lr * _adam_direction(grad, moments, betas, powers, options["eps"]))


def _sgd(lr: float, weight_decay: float, momentum: float, **options: Any) -> None:
    for at, parameter, grad in _gradients(options):
        if weight_decay:
            grad = grad + weight_decay * parameter
        if momentum:
            velocity = options["momentum_buffer_list"][at]
            carried = momentum * velocity + (1 - options["dampening"]) * grad
            velocity.copy_(grad if options["is_first_step"] else carried)
            grad = grad + momentum * velocity if options["nesterov"] else velocity
        parameter.sub_(lr * grad)


def _adagrad(lr: float, lr_decay: float, weight_decay: float, eps: float, **options: Any) -> None:
    for at, parameter, grad in _gradients(options):
        if weight_decay:
            grad = grad + weight_decay * parameter
        total = options["state_sums"][at].add_(grad * grad)
        rate = lr / (1 + (options["state_steps"][at].item() - 1) * lr_decay)
        parameter.sub_(rate * grad / (total.sqrt() + eps))


def _npu_adamw(
    var: Tensor, m: Tensor, v: Tensor, grad: Tensor, lr: float, **options: Any
) -> tuple[Tensor, ...]:
    betas = options["beta1"], options["beta2"]
    # The powers that it is given are those of the previous step.
    powers = options["beta1_power"] * betas[0], options["beta2_power"] * betas[1]
    largest = options["max_grad_norm"].clone() if options["amsgrad"] else None
    ascent = -grad if options["maximize"] else grad
    direction = _adam_direction(ascent, (m, v, largest), betas, powers, options["epsilon"])
    return var.mul_(1 - lr * options["weight_decay"]).sub_(lr * direction), m, v


FORMULAS: dict[str, Callable[..., Any]] = {
    "aten._fused_adam_": functools.partial(_adam, False),
    "aten._fused_adamw_": functools.partial(_adam, True),
    "aten._fused_sgd_": _sgd,
    "aten._fused_adagrad_": _adagrad,
    "npu.npu_apply_adam_w": _npu_adamw,
}
