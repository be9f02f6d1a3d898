"""Decides where an op belongs: its step, phase, module and source line."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from opdiff._capture import autograd
from opdiff._capture.autograd import Checkpoint, Site
from opdiff._capture.modules import OUTSIDE, ModulePath, Modules
from opdiff._capture.stacks import Stack, Stacks
from opdiff._capture.steps import Steps
from opdiff._trace import schema
from opdiff._trace.schema import NONE
from opdiff._trace.writer import Place, TraceWriter

_PHASE_OF_ACTIVITY = {"recompute": "backward", "scaler step": "optimizer"}


class Whereabouts(NamedTuple):
    """`leaf` is the tensor whose `.grad` the op writes, if it does."""

    place: Place
    checkpoint: Checkpoint | None
    leaf: torch.Tensor | None
    ends_step: bool


class Position(NamedTuple):
    """The stack and module that a graph's node was traced under."""

    stack: Stack
    module: ModulePath


class Scope(NamedTuple):
    """The call of a compiled graph: its record, and where its running node belongs, if one runs."""

    parent: int
    position: Callable[[], Position | None]


class Places:
    def __init__(self, writer: TraceWriter, modules: Modules) -> None:
        self.steps = Steps()
        self.stacks = Stacks(writer)
        self._writer = writer
        self._modules = modules
        self._forward_sites = autograd.ForwardSites()
        self._known: dict[tuple[Stack, ModulePath | None, int], Whereabouts] = {}

    def locate(self, thread: int, scope: Scope | None) -> Whereabouts:
        """Of the op that is being dispatched."""
        position, node = scope.position() if scope else None, autograd.running_node()
        stack = position.stack if position else self.stacks.current()
        if node is not None or scope or stack.checkpoint is not None:
            return self._work_out(thread, scope, position, node, stack)
        where = self._known.get(key := (stack, self._modules.outside(0), thread))
        if where is None or self.steps.has_ended or where.place.step != self.steps.current:
            where = self._known[key] = self._work_out(thread, None, None, None, stack)
        return where

    def _work_out(
        self, thread: int, scope: Scope | None, position: Position | None, node: Any, stack: Stack
    ) -> Whereabouts:
        phase = _PHASE_OF_ACTIVITY.get(stack.activity, stack.activity)
        is_backward = node is not None and phase != "optimizer"
        phase = "backward" if is_backward else phase
        if position:
            root, path = map(self._writer.string, position.module)
            site = Site(root, path, stack.number, NONE, "", None)
        else:
            site = self._backward_site(stack, node) if is_backward else self._own_site(stack)
        place = Place(
            thread,
            self.steps.admit(phase),
            schema.PHASES.index(phase),
            site.root,
            site.module,
            site.stack,
            stack.number,
            site.op,
            scope.parent if scope else NONE,
        )
        leaf = autograd.accumulated_leaf(node) if phase == "backward" and not position else None
        # GradScaler ends the step even when it skips the optimizer.
        return Whereabouts(place, site.checkpoint, leaf, stack.activity == "scaler step")

    def at_own_line(self, where: Whereabouts) -> Whereabouts:
        """For a backward that is written by hand, whose forward's first op says nothing of it."""
        place, source_of = where.place, self.stacks.source_of
        if source_of(place.stack) in (None, source_of(place.site)):
            return where
        return where._replace(place=place._replace(site=place.stack))

    def claim_nodes(
        self,
        where: Whereabouts,
        index: int,
        name: str,
        inputs: list[torch.Tensor],
        written: Sequence[int],
    ) -> None:
        """Make the op with this index the forward op of the autograd nodes that it made."""
        if not written and self._forward_sites.has_nothing_to_claim():
            return
        place = where.place
        forward = index if place.forward == NONE else place.forward
        site = Site(place.root, place.module, place.site, forward, name, where.checkpoint)
        self._forward_sites.claim(site, inputs, written)

    def _backward_site(self, stack: Stack, node: Any) -> Site:
        forward = self._forward_sites.site_of(node)
        if forward is None:
            return self._own_site(stack)
        if stack.activity != "recompute":
            return forward
        if forward.checkpoint is None:
            return self._own_site(stack)
        # The rerun starts from backward(), so put back what was around the first run.
        return self._own_site(
            self.stacks.rerun_under(forward.checkpoint.stack, stack), forward.checkpoint
        )

    def _own_site(self, stack: Stack, rerun_of: Checkpoint | None = None) -> Site:
        around = rerun_of.module if rerun_of else OUTSIDE
        checkpoint = None
        if stack.checkpoint is not None:
            module = self._modules.outside(stack.modules_in_checkpoint) or around
            checkpoint = Checkpoint(module, stack.checkpoint)
        root, path = map(self._writer.string, self._modules.outside(0) or around)
        return Site(root, path, stack.number, NONE, "", checkpoint)
