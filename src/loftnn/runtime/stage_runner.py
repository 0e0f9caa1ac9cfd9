"""Carrying out one rank's instructions for one batch."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from loftnn.comm.call import Call
from loftnn.comm.reducer import Replicas
from loftnn.errors import InputError
from loftnn.graph import randomness
from loftnn.graph.deferred import add_in_place
from loftnn.graph.inputs import Batch
from loftnn.graph.outline import ModelOutline
from loftnn.plan import replicas_of
from loftnn.planning.pieces import Pieces, Sources
from loftnn.planning.schedule import WAITS_FOR, Agenda, Instruction, Op, all_in_flight, halves
from loftnn.runtime.counts import Count
from loftnn.runtime.cut_codec import CutCodec
from loftnn.runtime.feeding import Feed
from loftnn.runtime.gathered_loss import GatheredLoss
from loftnn.runtime.gradients import Gradients
from loftnn.runtime.loss import Objective, PieceLoss
from loftnn.runtime.loss_reduction import LossWatcher, Reduced
from loftnn.runtime.loss_rows import Doubt
from loftnn.runtime.outputs import form_of, with_scalars_scaled
from loftnn.runtime.programs import Program
from loftnn.runtime.routing import Peer, Piece
from loftnn.runtime.shards import Shards
from loftnn.runtime.tied_weights import TIED_OPS, TiedWeights
from loftnn.runtime.trace import recorded
from loftnn.runtime.transaction import Transaction
from loftnn.runtime.work import Purpose, Work
from loftnn.trees import map_tensors, tensors_in

_BACKWARD_PASSES = (Op.BACKWARD, Op.BACKWARD_INPUTS, Op.BACKWARD_WEIGHTS)


@dataclass(frozen=True)
class LocalStages:
    """The stages that this rank holds, with what they keep from one batch to the next."""

    numbers: Sequence[int]
    objective: Objective
    replicas: Replicas
    tied: TiedWeights
    cuts: CutCodec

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
    sources: Sources
    pieces: Pieces
    feeds: Sequence[Feed]  # of the inputs, and of the targets if there are any
    outline: ModelOutline | None  # if the pieces' losses must be weighed
    gathered: GatheredLoss | None  # if the loss is computed once instead
    forgives: Callable[[Doubt], bool]  # whether a piece may go on after its loss has raised


class StageRunner:
    """Runs instructions, and leaves the gradients in `.grad` and the rest in its attributes."""

    def __init__(
        self, call: Call, stages: LocalStages, batch: SplitBatch, transaction: Transaction
    ) -> None:
        self._call, self._stages, self._batch, self._transaction = call, stages, batch, transaction
        self.work, self._program, self._plan = batch.work, batch.program, batch.program.plan
        self._pieces = defaultdict[int, dict[int, Piece]](dict)  # by stage and microbatch
        # Only training is lossy, so that an evaluation tells how good the model itself is.
        self._is_lossy, self._shards = self.work.purpose is Purpose.TRAINING, None
        if self._program.sharded:
            self._shards = Shards(call, self._program, stages.numbers[0], self._is_lossy)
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
        gathered = self._batch.gathered
        if not gathered or gathered.is_computed or self.work.dry:
            self._follow(instructions)
        elif self.work.backward and (self.work.step_batches[1:] or not all_in_flight(self._plan)):
            self._compute_gathered(gathered)  # from what the dry passes have left
            self._follow(instructions)
        else:
            forward, backward = halves(instructions)
            self._follow(forward)
            self._compute_gathered(gathered)
            self._follow(backward)
        self._gradients.join()

    def _compute_gathered(self, gathered: GatheredLoss) -> None:
        ranks, work = replicas_of(self._plan)[-1], self.work
        if self._call.rank in ranks:
            loss = gathered.compute(self._call, ranks, work.backward, self._include_parameter)
            if loss is not None:
                self.losses.append(PieceLoss(loss, None, 1.0))
            if loss is not None and work.select:
                self.outputs.append((range(work.rows), work.select(gathered.joined)))
            gathered.joined = None

    def _follow(self, instructions: Sequence[Instruction]) -> None:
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
        reductions, needs, *message = self._call.receive(instruction.peer, instruction.tag)
        values, supports = self._stages.cuts.decode_values(message)
        nodes = partition.crossings[instruction.peer_stage, instruction.stage]
        piece, peer = self._piece(instruction), _peer(instruction)
        piece.incoming(partition.graph, nodes, peer, instruction.rows, values, needs)
        piece.supports[peer] = list(itertools.compress(supports, needs))
        piece.reductions.update(
            {
                nodes[n]: Reduced(is_sum, count and Count(*count), *rest)
                for n, is_sum, count, *rest in reductions
            }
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
        # The model may compute the loss itself, or a term of it.
        outline, scalars = self._batch.outline, self._program.scalars_sent.get(stage, ())
        if watched := outline and (scalars or (is_last and outline.has_scalars)):
            watcher.add_constants(inputs)
        received = piece.assemble(partition.graph) if partition else {}
        for node, reduced in piece.reductions.items():
            watcher.assume(received[node], reduced)
        with self._computing(), watcher if watched else contextlib.nullcontext():
            if partition is None:
                outputs = inputs.call_model(self._program.state.given)
            else:
                assert code is not None
                defers = (stage, microbatch) in self._deferring
                swap = self._gradients.deferred[stage].swap if defers else add_in_place
                piece.produced, computed = code(
                    inputs.tensors,
                    received,
                    self._shards.around(swap) if self._shards else swap,
                )
                if not is_last:
                    found = {node: watcher.of(piece.produced[node]) for node in scalars}
                    piece.reductions = {n: r for n, r in found.items() if r != Reduced()}
                    return
                outputs = partition.graph.build_output(computed)
        with self._computing():
            self._finish_forward(instruction, outputs, watcher)

    def _finish_forward(self, instruction: Instruction, outputs: Any, watcher: LossWatcher) -> None:
        work, piece = self.work, self._piece(instruction)
        if self._plan.channels_last:  # the caller's code may count on the usual layout
            outputs = map_tensors(lambda x: x.contiguous() if x.dim() == 4 else x, outputs)
        loss, batch = None, self._batch
        if batch.gathered:
            targets = batch.feeds[1].piece(instruction, None if batch.sources else ())
            owners = batch.sources[instruction.microbatch] if batch.sources else {}
            batch.gathered.add(work.place, piece.rows, outputs, watcher, targets, owners)
            piece.outputs = outputs if work.backward else None
        elif work.batch.targets is not None:
            loss = self._loss_of(outputs, batch.feeds[1].piece(instruction), watcher)
        if work.keep_outputs or (work.delivers and not batch.gathered):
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

    def _loss_of(self, outputs: Any, targets: Batch, watcher: LossWatcher) -> PieceLoss:
        watcher.is_alone = len(self._stages.replicas.ranks) < len(self._call.ranks)
        if outline := self._batch.outline:
            structure, dims = form_of(outputs, outline)
            is_one_row = self.work.batch.inputs.rows == 1  # its outline has no dimensions
            leaves = structure.leaves_of(outputs) or []
            watcher.track(leaves, [0] * len(dims) if is_one_row else dims, targets)
        loss = self._stages.objective.of_piece(outputs, targets, self.work, watcher)
        if loss.error and not (loss.doubt and self._batch.forgives(loss.doubt)):
            raise loss.error
        self.losses.append(replace(loss, value=loss.value.detach()))
        return loss

    def _include_parameter(self, parameter: Tensor) -> None:
        """Adds a parameter that the loss uses to the transaction, if it is not the model's."""
        is_own = parameter.requires_grad and not parameter.is_meta
        if self.work.backward and is_own and parameter not in self._program.parameters:
            if len(self._stages.replicas.ranks) > 1:
                raise InputError(
                    "loss_fn has trainable parameters of its own, which the replicas of the last "
                    "stage would not keep equal. Move them into the model; examples/gan.py "
                    "shows that for two networks."
                )
            self._transaction.include(parameter)

    def _send(self, instruction: Instruction) -> None:
        partition, peer, rows = self._program.partition, instruction.peer, instruction.rows
        assert partition is not None
        theirs = self._batch.pieces[instruction.microbatch][instruction.peer_stage][peer]
        first = rows.start == theirs.start
        nodes = partition.crossings[instruction.stage, instruction.peer_stage]
        piece, graph = self._piece(instruction), partition.graph
        values, needs = piece.outgoing(graph, nodes, _peer(instruction), rows, first)
        message, supports = self._stages.cuts.encode_values(
            peer, [*values.values()], [node in graph.rectified for node in values], self._is_lossy
        )
        piece.supports[_peer(instruction)] = list(itertools.compress(supports, needs))
        known = piece.reductions
        reductions = [[n, *astuple(known[node])] for n, node in enumerate(nodes) if node in known]
        self._call.send(peer, instruction.tag, [reductions, needs, *message])

    def _receive_gradient(self, instruction: Instruction) -> None:
        if self._expects(instruction):
            piece, peer = self._piece(instruction), _peer(instruction)
            message = self._call.receive(instruction.peer, instruction.tag)
            gradients = self._stages.cuts.decode_gradients(message, piece.supports.pop(peer))
            piece.add_gradients(peer, gradients)

    def _backward(self, instruction: Instruction) -> None:
        is_last, piece = (
            instruction is self._last_backward[instruction.stage],
            self._piece(instruction),
        )
        if (gathered := self._batch.gathered) and piece.outputs is not None:
            for root, gradient in gathered.roots(self.work.place, piece.rows, piece.outputs):
                piece.roots.append(root)
                piece.root_gradients.append(gradient)
            piece.outputs = None
        with self._computing(), self._gradients.backward(instruction.stage, is_last):
            piece.backward()

    def _backward_weights(self, instruction: Instruction) -> None:
        with self._computing(), torch.autocast(self._call.device.type, enabled=False):
            self._gradients.run_deferred(instruction.stage)

    def _send_gradient(self, instruction: Instruction) -> None:
        piece, peer = self._piece(instruction), _peer(instruction)
        if gradients := [leaf.grad for leaf in piece.received.pop(peer)]:
            cuts, supports = self._stages.cuts, piece.supports.pop(peer)
            message = cuts.encode_gradients(instruction.peer, gradients, supports)
            self._call.send(instruction.peer, instruction.tag, message)

    def _send_credit(self, instruction: Instruction) -> None:
        self._call.send(instruction.peer, instruction.tag, [])

    def _receive_credit(self, instruction: Instruction) -> None:
        self._call.receive(instruction.peer, instruction.tag)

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
    Op.SEND_CREDIT: StageRunner._send_credit,
    Op.RECEIVE_CREDIT: StageRunner._receive_credit,
    Op.SERVE: StageRunner._shard,
    Op.RELEASE: StageRunner._shard,
    Op.REDUCE: StageRunner._reduce,
    **dict.fromkeys(TIED_OPS, StageRunner._move_tied),
}
