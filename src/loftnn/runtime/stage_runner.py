"""Carrying out one rank's instructions for one batch."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.comm.codecs import MASK_MAGNITUDE, decode, encode
from loftnn.comm.reducer import Replicas
from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.deferred import add_in_place
from loftnn.plan import codec_between
from loftnn.planning.pieces import Pieces
from loftnn.planning.schedule import WAITS_FOR, Agenda, Instruction, Op
from loftnn.runtime.feeding import Feed
from loftnn.runtime.gradients import Gradients
from loftnn.runtime.loss import Objective, PieceLoss
from loftnn.runtime.loss_reduction import LossWatcher
from loftnn.runtime.outputs import with_scalars_scaled
from loftnn.runtime.programs import Program
from loftnn.runtime.routing import Peer, Piece
from loftnn.runtime.shards import Shards
from loftnn.runtime.tied_weights import TIED_OPS, TiedWeights
from loftnn.runtime.trace import recorded
from loftnn.runtime.transaction import Transaction
from loftnn.runtime.work import Work
from loftnn.trees import map_tensors, tensors_in

_BACKWARD_PASSES = (Op.BACKWARD, Op.BACKWARD_INPUTS, Op.BACKWARD_WEIGHTS)


@dataclass(frozen=True)
class LocalStages:
    """The stages that this rank holds, with what they keep from one batch to the next."""

    numbers: Sequence[int]
    objective: Objective
    replicas: Replicas
    tied: TiedWeights

    @contextlib.contextmanager
    def forgetting_on_error(self) -> Iterator[None]:
        """Drops what was kept if a batch fails, since nobody knows then what has arrived."""
        try:
            with self.replicas.forgetting_on_error():
                yield
        except BaseException:
            self.tied.forget()
            raise


@dataclass(frozen=True)
class SplitBatch:
    """A batch in its pieces, with the code that takes them."""

    work: Work
    program: Program
    pieces: Pieces
    feeds: Sequence[Feed]  # of the inputs, and of the targets if there are any
    loss_inside: bool  # whether the model may compute the loss itself


class StageRunner:
    """Runs instructions, and leaves the gradients in `.grad` and the rest in its attributes."""

    def __init__(
        self, call: Call, stages: LocalStages, batch: SplitBatch, transaction: Transaction
    ) -> None:
        self._call, self._stages, self._batch, self._transaction = call, stages, batch, transaction
        self.work, self._program, self._plan = batch.work, batch.program, batch.program.plan
        self._pieces = defaultdict[int, dict[int, Piece]](dict)  # by stage and microbatch
        self._shards = None
        if self._program.sharded:
            self._shards = Shards(call, self._program, stages.numbers[0], self.work.backward)
        self.losses: list[PieceLoss] = []
        self.outputs: list[tuple[range, Any]] = []
        self.microbatch_seconds = 0.0  # of computing, on average

    def run(self, instructions: Sequence[Instruction]) -> None:
        self._deferring = {
            (i.stage, i.microbatch) for i in instructions if i.op is Op.BACKWARD_INPUTS
        }
        self._last_backward = {i.stage: i for i in instructions if i.op in _BACKWARD_PASSES}
        replicas = self._stages.replicas if any(i.op is Op.REDUCE for i in instructions) else None
        self._gradients = Gradients(
            self._call, self._program, self._transaction.trainable, replicas
        )
        agenda, recorder = Agenda(instructions), self._call.connections.recorder
        while choices := agenda.choices():
            self._call.check()
            # With one choice, its handler does the waiting.
            instruction = next(filter(self._is_ready, choices), None) if choices[1:] else choices[0]
            with recorded(recorder, instruction or choices[0]):
                if instruction:
                    _HANDLERS[instruction.op](self, instruction)
                    agenda.remove(instruction)
                else:
                    self._call.wait_for_any([(choice.peer, choice.tag) for choice in choices])
        self._gradients.join()

    def _is_ready(self, instruction: Instruction) -> bool:
        return not self._expects(instruction) or self._call.has_arrived(
            instruction.peer, instruction.tag
        )

    def _expects(self, instruction: Instruction) -> bool:
        """Whether the instruction takes a message. No gradient comes if nothing sent needs one."""
        if instruction.op is Op.RECEIVE_GRADIENT:
            return bool(self._piece(instruction).sent[_peer(instruction)])
        return instruction.op in WAITS_FOR

    def _piece(self, instruction: Instruction) -> Piece:
        microbatch, pieces = instruction.microbatch, self._pieces[instruction.stage]
        if microbatch not in pieces:
            pieces[microbatch] = Piece(
                self._batch.pieces[microbatch][instruction.stage][self._call.rank]
            )
        return pieces[microbatch]

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.microbatch_seconds += (time.perf_counter() - start) / len(self._batch.pieces)

    def _receive(self, instruction: Instruction) -> None:
        partition = self._program.partition
        assert partition is not None
        message = decode(self._call.receive(instruction.peer, instruction.tag))
        nodes = partition.crossings[instruction.peer_stage, instruction.stage]
        self._piece(instruction).incoming(
            partition.graph, nodes, _peer(instruction), instruction.rows, message
        )

    def _forward(self, instruction: Instruction) -> None:
        microbatch, stage = instruction.microbatch, instruction.stage
        partition, code = self._program.partition, self._program.code.get(stage)
        piece, is_last = self._piece(instruction), stage == len(self._plan.stages) - 1
        inputs = self._batch.feeds[0].piece(instruction, code.inputs_read if code else None)
        if not self.work.backward:
            self._pieces[stage] = {microbatch: piece}
        later = [stage] if stage != self._stages.numbers[0] else []
        seed = randomness.seed_from(self.work.seed, microbatch, self._call.rank, *later)
        randomness.reseed(seed, self._call.device)
        watcher = LossWatcher(len(piece.rows), self.work.rows, self._include_parameter)
        if watched := self._batch.loss_inside and is_last:
            watcher.add_constants(inputs)
        with self._computing(), watcher if watched else contextlib.nullcontext():
            if partition is None:
                outputs = inputs.call_model(self._program.state.given)
            else:
                assert code is not None
                defers = (stage, microbatch) in self._deferring
                swap = self._gradients.deferred[stage].swap if defers else add_in_place
                piece.produced, computed = code(
                    inputs.tensors,
                    piece.assemble(partition.graph),
                    self._shards.around(swap) if self._shards else swap,
                )
                if not is_last:
                    return
                outputs = partition.graph.build_output(computed)
        with self._computing():
            self._finish_forward(instruction, outputs, watcher)

    def _finish_forward(self, instruction: Instruction, outputs: Any, watcher: LossWatcher) -> None:
        work, piece = self.work, self._piece(instruction)
        if self._plan.channels_last:  # the caller's code may count on the usual layout
            outputs = map_tensors(lambda x: x.contiguous() if x.dim() == 4 else x, outputs)
        loss = None
        if work.batch.targets is not None:
            targets = self._batch.feeds[1].piece(instruction)
            loss = self._stages.objective.of_piece(outputs, targets, work, watcher)
            self.losses.append(PieceLoss(loss.value.detach(), loss.weight, loss.expected_weight))
        if work.keep_outputs or work.delivers:
            kept = work.select(outputs) if work.select else outputs
            if work.select and loss:  # scalars are joined by rows, and should count as losses do
                kept = with_scalars_scaled(
                    kept,
                    loss.scale * work.rows / len(piece.rows),
                    lambda value: loss.weight is not None or watcher.of(value).is_sum,
                )
            self.outputs.append((piece.rows, map_tensors(Tensor.detach, kept)))
        if not (loss and work.backward):
            return
        if not loss.scale:  # nothing counts here, and the loss is NaN
            piece.roots = [x for x in tensors_in(outputs) if x.requires_grad and x.dim()]
            piece.root_gradients = [torch.zeros_like(root) for root in piece.roots]
        elif loss.value.requires_grad:
            piece.roots = [loss.value]
            piece.root_gradients = [torch.full_like(loss.value, loss.scale)]
        else:
            raise InputError(
                "The loss depends on no trainable parameter. Unfreeze one, keep loss_fn "
                "differentiable, or evaluate instead of training."
            )

    def _include_parameter(self, parameter: Tensor) -> None:
        """Adds a parameter that the loss uses to the transaction, if it is not the model's."""
        if self.work.backward and parameter not in self._program.parameters:
            if len(self._stages.replicas.ranks) > 1:
                raise InputError(
                    "loss_fn has trainable parameters of its own, which the replicas of the last "
                    "stage would not keep equal. Move them into the model."
                )
            self._transaction.include(parameter)

    def _send(self, instruction: Instruction) -> None:
        partition, peer, rows = self._program.partition, instruction.peer, instruction.rows
        assert partition is not None
        theirs = self._batch.pieces[instruction.microbatch][instruction.peer_stage][peer]
        first = rows.start == theirs.start
        nodes = partition.crossings[instruction.stage, instruction.peer_stage]
        message = self._piece(instruction).outgoing(
            partition.graph, nodes, _peer(instruction), rows, first
        )
        # Only training is lossy, so that an evaluation tells how good the model itself is.
        codec = codec_between(self._plan, self._call.rank, peer) if self.work.backward else None
        self._call.send(peer, instruction.tag, encode(message, codec, MASK_MAGNITUDE))

    def _receive_gradient(self, instruction: Instruction) -> None:
        if self._expects(instruction):
            gradients = decode(self._call.receive(instruction.peer, instruction.tag))
            self._piece(instruction).add_gradients(_peer(instruction), gradients)

    def _backward(self, instruction: Instruction) -> None:
        is_last = instruction is self._last_backward[instruction.stage]
        with self._computing(), self._gradients.backward(instruction.stage, is_last):
            self._piece(instruction).backward()

    def _backward_weights(self, instruction: Instruction) -> None:
        with self._computing(), torch.autocast(self._call.device.type, enabled=False):
            self._gradients.run_deferred(instruction.stage)

    def _send_gradient(self, instruction: Instruction) -> None:
        if leaves := self._piece(instruction).received.pop(_peer(instruction)):
            codec = codec_between(self._plan, self._call.rank, instruction.peer)
            self._call.send(
                instruction.peer, instruction.tag, encode([leaf.grad for leaf in leaves], codec)
            )

    def _move_tied(self, instruction: Instruction) -> None:
        if instruction.op in (Op.SEND_TIED_GRADIENT, Op.RECEIVE_TIED_GRADIENT):
            self._gradients.join()
        self._stages.tied.run(self._call, instruction, self._program.ties, self.work.backward)

    def _shard(self, instruction: Instruction) -> None:
        assert self._shards is not None
        return self._shards.serve() if instruction.op is Op.SERVE else self._shards.release()

    def _reduce(self, _: Instruction) -> None:
        self._gradients.join()
        self._gradients.reduce()


def _peer(transfer: Instruction) -> Peer:
    return transfer.peer, transfer.peer_stage


_HANDLERS: dict[Op, Callable[[StageRunner, Instruction], None]] = {
    Op.RECEIVE: StageRunner._receive,
    Op.FORWARD: StageRunner._forward,
    Op.SEND: StageRunner._send,
    Op.RECEIVE_GRADIENT: StageRunner._receive_gradient,
    Op.BACKWARD: StageRunner._backward,
    Op.BACKWARD_INPUTS: StageRunner._backward,
    Op.BACKWARD_WEIGHTS: StageRunner._backward_weights,
    Op.SEND_GRADIENT: StageRunner._send_gradient,
    Op.SERVE: StageRunner._shard,
    Op.RELEASE: StageRunner._shard,
    Op.REDUCE: StageRunner._reduce,
    **dict.fromkeys(TIED_OPS, StageRunner._move_tied),
}
