"""A sharded stage. Its first rank runs the stage, and asks the others for their part of each
`Linear`'s output features (column parallelism; Shoeybi et al., Megatron-LM, 2019)."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loftnn.accelerator import autocast_dtype
from loftnn.comm.call import Call
from loftnn.comm.codecs import decode, encode
from loftnn.errors import InputError
from loftnn.graph.state import ModelState
from loftnn.plan import Plan, codec_between

Swap = Callable[..., Any]
# From the name of a weight, to that of its bias and to each rank's output features.
Sharded = Mapping[str, tuple[str | None, Mapping[int, range]]]


class _Ticket:
    """One call of a layer. It lives as long as autograd may come back to that call."""

    def __init__(self, number: int, widths: Mapping[int, int]) -> None:
        self.number, self.widths, self.backward_number = number, widths, -1


class Shards:
    """One rank's part in one step."""

    def __init__(
        self,
        call: Call,
        plan: Plan,
        ranks: Sequence[int],
        state: ModelState,
        sharded: Sharded,
        lossy: bool,
    ) -> None:
        self._call, self._plan, self._state, self._sharded = call, plan, state, sharded
        self._leader, *self._servers = ranks
        self._names = {state[name]: name for name in sharded}
        self._numbers, self._lossy = itertools.count(), lossy
        self._unneeded: list[int] = []
        for name in state.slices:
            if state[name]._backward_hooks or state[name]._post_accumulate_grad_hooks:
                raise InputError(
                    f"{name!r} has a hook, which its shards would not run. Remove the hook, or "
                    "keep that layer out of the sharded stage."
                )

    def around(self, other: Swap) -> Swap:
        """For a stage's code. What is no sharded layer goes to `other`."""

        def swap(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if operation is torch.ops.aten.linear.default and args[1] in self._names:
                return self._linear(self._names[args[1]], args[0])
            return other(operation, *args, **kwargs)

        return swap

    def release(self) -> None:
        self.ask("done", {server: [] for server in self._servers})

    def serve(self) -> None:
        kept: dict[int, tuple[Tensor, Tensor]] = {}
        for number in itertools.count():
            kind, unneeded, *message = decode(self._call.receive(self._leader, f"request {number}"))
            if kind == "done":
                return
            if kind == "forward":
                name, x, recording, needs_gradient = message
                with (
                    torch.set_grad_enabled(recording),
                    torch.autocast(x.device.type, enabled=False),
                ):
                    answer = self._own_part(name, x.requires_grad_(needs_gradient))
                if answer.requires_grad:
                    kept[number] = x, answer
                self._send(self._leader, f"answer {number}", [answer])
            elif kind == "backward":
                x, output = kept.pop(message[0])
                output.backward(message[1])
                if x.requires_grad:
                    self._send(self._leader, f"answer {number}", [x.grad])
            for earlier in unneeded:
                kept.pop(earlier, None)

    def _own_part(self, name: str, x: Tensor) -> Tensor:
        bias = self._sharded[name][0]
        found = (self._state.local(name), self._state.local(bias) if bias else None)
        if x.dtype in (torch.float16, torch.bfloat16):  # as autocast does
            return functional.linear(x, *(t if t is None else t.to(x.dtype) for t in found))  # type: ignore[arg-type]
        return functional.linear(x, *found)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        if (dtype := autocast_dtype(x.device)) and x.dtype != torch.float64:
            x = x.to(dtype)
        bias, parts = self._sharded[name]
        recording = torch.is_grad_enabled()
        servers = [server for server in self._servers if parts[server]]
        request = [name, x, recording, recording and x.requires_grad]
        number = self.ask("forward", dict.fromkeys(servers, request))
        ticket = _Ticket(number, {server: len(parts[server]) for server in servers})
        weakref.finalize(ticket, self._unneeded.append, number)
        # Backward takes these three in reverse, so the servers work while this rank does.
        trainable = (self._state.local(n) for n in (name, bias) if n)
        token = _Scattered.apply(self, ticket, x, *trainable)
        output: Tensor = _Gathered.apply(self, ticket, token, self._own_part(name, x))
        return output

    def ask(self, kind: str, requests: Mapping[int, list[Any]]) -> int:
        """A server that is not asked still hears of it, since all count the requests."""
        number, unneeded = next(self._numbers), [self._unneeded.pop() for _ in self._unneeded[:]]
        for server in self._servers:
            message = (
                [kind, unneeded, *requests[server]] if server in requests else ["pass", unneeded]
            )
            self._send(server, f"request {number}", message)
        return number

    def _send(self, peer: int, tag: str, values: list[Any]) -> None:
        codec = codec_between(self._plan, self._call.rank, peer) if self._lossy else None
        self._call.send(peer, tag, encode(values, codec))

    def answers(self, number: int, servers: Mapping[int, int]) -> list[Tensor]:
        return [decode(self._call.receive(server, f"answer {number}"))[0] for server in servers]


class _Scattered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shards: Shards, ticket: _Ticket, x: Tensor, *own: Tensor) -> Tensor:
        ctx.shards, ctx.ticket, ctx.count = shards, ticket, len(own)
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        total = None
        if ctx.needs_input_grad[2]:
            for part in ctx.shards.answers(ctx.ticket.backward_number, ctx.ticket.widths):
                total = part if total is None else total + part
        return None, None, total, *[None] * ctx.count


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shards: Shards, ticket: _Ticket, token: Tensor, own: Tensor) -> Tensor:
        ctx.shards, ctx.ticket, ctx.width = shards, ticket, own.shape[-1]
        return torch.cat([own, *shards.answers(ticket.number, ticket.widths)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ticket = ctx.ticket
        own, *parts = gradient.split([ctx.width, *ticket.widths.values()], -1)
        requests = {
            server: [ticket.number, part] for server, part in zip(ticket.widths, parts, strict=True)
        }
        ticket.backward_number = ctx.shards.ask("backward", requests)
        return None, None, gradient.new_zeros(()), own
