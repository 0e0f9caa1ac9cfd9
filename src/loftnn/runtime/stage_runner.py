"""One rank's instructions for one batch, carried out."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.comm.codecs import MASK_MAGNITUDE, decode, encode
from loftnn.comm.reducer import Reduction, Replicas
from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.cutting import Cutting, StageCode, call_plainly
from loftnn.graph.deferred import Deferred
from loftnn.graph.inputs import Batch
from loftnn.plan import Plan, codec_between, stage_of
from loftnn.planning.pieces import Pieces
from loftnn.planning.schedule import Instruction, Op
from loftnn.runtime.feeding import Feed, Local
from loftnn.runtime.loss import Objective, PieceLoss
from loftnn.runtime.recompute import RecomputingCode
from loftnn.runtime.reductions import Watcher
from loftnn.runtime.routing import Piece
from loftnn.runtime.shards import Sharded, Shards
from loftnn.runtime.tied_weights import TiedWeights
from loftnn.runtime.trace import recorded
from loftnn.trees import flatten, map_leaves

_BACKWARD_PASSES = (Op.BACKWARD, Op.BACKWARD_INPUTS, Op.BACKWARD_WEIGHTS)


@dataclass(frozen=True)
class Work:
    """A batch, and what to do with it. Without `targets` there is no loss."""

    inputs: Batch
    targets: Batch | None
    backward: bool
    keep_outputs: bool
    loaded: str | None  # a digest of state that the caller has loaded since the last batch
    local: Local | None = None  # then the two batches have only the shapes
    note: Callable[[], Any] = lambda: None  # what this rank tells all others as the batch ends


@dataclass(frozen=True)
class Program:
    """A plan laid onto one capture of the model. Without a cutting, the model runs as it is."""

    plan: Plan
    model: Callable[..., Any]
    cutting: Cutting | None
    code: StageCode | RecomputingCode | None  # of this rank's stage
    loans: Mapping[tuple[int, int], list[str]]
    sharded: Sharded  # of this rank's stage


class Step:
    """`trainable` is what this rank's stage owns, in the order in which backward reaches it.

    `on_leaf` hears of the parameters that the loss uses. With `loss_inside`, the model may
    compute the loss itself. `feeds` give the inputs, and the targets if there are any.
    """

    def __init__(
        self,
        call: Call,
        program: Program,
        pieces: Pieces,
        work: Work,
        feeds: Sequence[Feed],
        objective: Objective,
        ledger: TiedWeights,
        trainable: Mapping[str, Tensor],
        seed: int,
        on_leaf: Callable[[Tensor], None],
        loss_inside: bool,
    ) -> None:
        self._call, self._program, self._all_pieces, self._work = call, program, pieces, work
        self._objective, self._ledger, self._seed = objective, ledger, seed
        self._stage = self._stage_of(call.rank)
        self._device, self._on_leaf, self._loss_inside = call.transport.device, on_leaf, loss_inside
        self._pieces: dict[int, Piece] = {}
        self._deferring: set[int] = set()
        self._deferred, self._feeds, self._shards = Deferred(), feeds, None
        if program.sharded and program.cutting:
            ranks, state = program.plan.stages[self._stage].ranks, program.cutting.graph.state
            self._shards = Shards(call, program.plan, ranks, state, program.sharded, work.backward)
        self._last_backward: Instruction | None = None
        self._reduction: Reduction | None = None
        lent = {
            n for (owner, _), names in program.loans.items() if owner == self._stage for n in names
        }
        self._own = [tensor for name, tensor in trainable.items() if name not in lent]
        self._lent = [tensor for name, tensor in trainable.items() if name in lent]
        self.losses: list[PieceLoss] = []
        self.outputs: list[tuple[range, Any]] = []
        self.busy_seconds = 0.0

    def run(self, instructions: Sequence[Instruction], replicas: Replicas) -> None:
        for instruction in instructions:
            if instruction.op is Op.BACKWARD_INPUTS:
                self._deferring.add(instruction.microbatch)
            if instruction.op in _BACKWARD_PASSES:
                self._last_backward = instruction
            if instruction.op is Op.REDUCE:
                self._reduction = Reduction(self._call, replicas, [*self._own, *self._lent])
        for instruction in instructions:
            self._call.check()
            with recorded(self._call.transport.recorder, instruction):
                _HANDLERS[instruction.op](self, instruction)

    def _stage_of(self, rank: int) -> int:
        stage = stage_of(self._program.plan, rank)
        assert stage is not None
        return stage

    def _piece(self, microbatch: int) -> Piece:
        if microbatch not in self._pieces:
            rows = self._all_pieces[microbatch][self._stage][self._call.rank]
            self._pieces[microbatch] = Piece(rows)
        return self._pieces[microbatch]

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.busy_seconds += time.perf_counter() - start

    def _receive(self, instruction: Instruction) -> None:
        _, microbatch, rows, peer = instruction
        cutting = self._program.cutting
        assert cutting is not None
        message = decode(self._call.receive(peer, f"microbatch {microbatch}"))
        nodes = cutting.crossings[self._stage_of(peer), self._stage]
        self._piece(microbatch).incoming(cutting.graph, nodes, peer, rows, message)

    def _forward(self, instruction: Instruction) -> None:
        microbatch, cutting, code = (
            instruction.microbatch,
            self._program.cutting,
            self._program.code,
        )
        piece = self._piece(microbatch)
        inputs = self._feeds[0].piece(microbatch, piece.rows, code.inputs_read if code else None)
        if not self._work.backward:
            self._pieces = {microbatch: piece}
        seed = randomness.seed_from(self._seed, microbatch, self._call.rank)
        randomness.reseed(seed, self._device)
        watcher = Watcher(len(piece.rows), self._work.inputs.rows, self._on_leaf)
        watched = self._loss_inside and self._stage == len(self._program.plan.stages) - 1
        with self._computing(), watcher if watched else contextlib.nullcontext():
            if cutting is None:
                outputs = inputs.feed(self._program.model)
            else:
                assert code is not None
                swap = self._deferred.swap if microbatch in self._deferring else call_plainly
                piece.produced, computed = code(
                    inputs.tensors,
                    piece.assemble(cutting.graph),
                    self._shards.around(swap) if self._shards else swap,
                )
                if self._stage < len(cutting.starts) - 1:
                    return
                outputs = cutting.graph.build_output(computed)
        with self._computing():
            self._finish_forward(microbatch, outputs, watcher)

    def _finish_forward(self, microbatch: int, outputs: Any, watcher: Watcher) -> None:
        work, piece = self._work, self._pieces[microbatch]
        if self._program.plan.channels_last:  # the caller's code may count on the usual layout
            outputs = map_leaves(
                lambda x: x.contiguous() if isinstance(x, Tensor) and x.dim() == 4 else x, outputs
            )
        if work.keep_outputs:
            kept = map_leaves(lambda x: x.detach() if isinstance(x, Tensor) else x, outputs)
            self.outputs.append((piece.rows, kept))
        if work.targets is None:
            return
        targets = self._feeds[1].piece(microbatch, piece.rows)
        loss = self._objective.of_piece(outputs, targets, work.targets, watcher)
        self.losses.append(PieceLoss(loss.value.detach(), loss.weight, loss.expected_weight))
        if not work.backward:
            return
        if not loss.scale:  # nothing counts here, and the loss is NaN
            leaves = flatten(outputs)[0]
            piece.roots = [
                x for x in leaves if isinstance(x, Tensor) and x.requires_grad and x.dim()
            ]
            piece.root_gradients = [torch.zeros_like(root) for root in piece.roots]
        elif loss.value.requires_grad:
            piece.roots = [loss.value]
            piece.root_gradients = [torch.full_like(loss.value, loss.scale)]
        else:
            raise InputError(
                "The loss depends on no trainable parameter. Unfreeze one, keep loss_fn "
                "differentiable, or evaluate instead of training."
            )

    def _send(self, instruction: Instruction) -> None:
        _, microbatch, rows, peer = instruction
        cutting = self._program.cutting
        assert cutting is not None
        stage = self._stage_of(peer)
        first = rows.start == self._all_pieces[microbatch][stage][peer].start
        nodes = cutting.crossings[self._stage, stage]
        message = self._pieces[microbatch].outgoing(cutting.graph, nodes, peer, rows, first)
        # Only training is lossy, so that an evaluation tells how good the model itself is.
        codec = (
            codec_between(self._program.plan, self._call.rank, peer)
            if self._work.backward
            else None
        )
        self._call.send(peer, f"microbatch {microbatch}", encode(message, codec, MASK_MAGNITUDE))

    def _receive_gradient(self, instruction: Instruction) -> None:
        _, microbatch, _, peer = instruction
        if (piece := self._pieces[microbatch]).sent[peer]:
            piece.add_gradients(peer, decode(self._call.receive(peer, f"gradient {microbatch}")))

    def _backward(self, instruction: Instruction) -> None:
        with self._computing(), contextlib.ExitStack() as hooks:
            if self._reduction and instruction is self._last_backward:
                for parameter in self._own:
                    hook = parameter.register_post_accumulate_grad_hook(self._reduction.ready)
                    hooks.callback(hook.remove)
            self._pieces[instruction.microbatch].backward()

    def _backward_weights(self, _: Instruction) -> None:
        deferred, reduction = self._deferred, self._reduction
        with self._computing(), torch.autocast(self._device.type, enabled=False):
            if reduction is None:
                return deferred.run()
            waiting, own = set(map(id, deferred.weights())), set(map(id, self._own))
            for parameter in self._own:
                if id(parameter) not in waiting:
                    reduction.ready(parameter)
            deferred.run(lambda weight: reduction.ready(weight) if id(weight) in own else None)

    def _send_gradient(self, instruction: Instruction) -> None:
        _, microbatch, _, peer = instruction
        if leaves := self._pieces[microbatch].received.pop(peer):
            codec = codec_between(self._program.plan, self._call.rank, peer)
            self._call.send(
                peer, f"gradient {microbatch}", encode([leaf.grad for leaf in leaves], codec)
            )

    def _loan(self, instruction: Instruction) -> None:
        op, _, _, peer = instruction
        pair = (self._stage, self._stage_of(peer))
        names = self._program.loans[
            pair if op in (Op.SEND_TIED, Op.RECEIVE_TIED_GRADIENT) else (pair[1], pair[0])
        ]
        if op is Op.SEND_TIED:
            return self._ledger.lend(self._call, peer, names, self._work.backward)
        {
            Op.RECEIVE_TIED: self._ledger.borrow,
            Op.SEND_TIED_GRADIENT: self._ledger.repay,
            Op.RECEIVE_TIED_GRADIENT: self._ledger.collect,
        }[op](self._call, peer, names)

    def _shard(self, instruction: Instruction) -> None:
        assert self._shards is not None
        return self._shards.serve() if instruction.op is Op.SERVE else self._shards.release()

    def _reduce(self, _: Instruction) -> None:
        assert self._reduction is not None
        self._reduction.finish()


_HANDLERS: dict[Op, Callable[[Step, Instruction], None]] = {
    Op.RECEIVE: Step._receive,
    Op.FORWARD: Step._forward,
    Op.SEND: Step._send,
    Op.RECEIVE_GRADIENT: Step._receive_gradient,
    Op.BACKWARD: Step._backward,
    Op.BACKWARD_INPUTS: Step._backward,
    Op.BACKWARD_WEIGHTS: Step._backward_weights,
    Op.SEND_GRADIENT: Step._send_gradient,
    Op.SERVE: Step._shard,
    Op.RELEASE: Step._shard,
    Op.REDUCE: Step._reduce,
    **dict.fromkeys(
        (Op.SEND_TIED, Op.RECEIVE_TIED, Op.SEND_TIED_GRADIENT, Op.RECEIVE_TIED_GRADIENT), Step._loan
    ),
}
