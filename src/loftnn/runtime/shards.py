"""A sharded stage. Its first rank runs the stage, and asks the others for their part of each
`Linear`'s output features (column parallelism; Shoeybi et al., Megatron-LM, 2019)."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from loftnn.accelerator import autocast_dtype
from loftnn.comm.call import Call
from loftnn.comm.codecs import decode, encode
from loftnn.errors import InputError
from loftnn.plan import codec_between
from loftnn.runtime.programs import Program

Swap = Callable[..., Any]


@dataclass
class _LayerCall:
    """One call of a sharded layer. It lives as long as autograd may come back to that call."""

    number: int
    widths: Mapping[int, int]
    backward_number: int = -1


class Shards:
    """One rank's part in a sharded stage, for one batch. With `lossy`, links may compress."""

    def __init__(self, call: Call, program: Program, stage: int, lossy: bool) -> None:
        state, self._sharded = program.state, program.sharded
        self._call, self._plan, self._state = call, program.plan, state
        self._leader, *self._servers = program.plan.stages[stage].ranks
        self._names = {state[name]: name for name in self._sharded}
        self._numbers, self._lossy = itertools.count(), lossy
        self._unneeded: list[int] = []
        for name in state.slices:
            if state[name]._backward_hooks or state[name]._post_accumulate_grad_hooks:
                raise InputError(
                    f"{name!r} has a hook, which its shards would not run. Remove the hook, or "
                    "keep that layer out of the sharded stage."
                )

    def around(self, other: Swap) -> Swap:
        """A swap for the stage's code, which runs sharded layers and leaves the rest to `other`."""

        def swap(operation: Any, *args: Any, **kwargs: Any) -> Any:
            if operation is torch.ops.aten.linear.default and args[1] in self._names:
                return self._linear(self._names[args[1]], args[0])
            return other(operation, *args, **kwargs)

        return swap

    def release(self) -> None:
        """On the first rank: lets the others return from `serve`."""
        self.ask("done", {server: [] for server in self._servers})

    def serve(self) -> None:
        """On the other ranks: answers the first rank's requests until it releases them."""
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
        found = [self._state.local(n) for n in (name, bias) if n]
        if x.dtype in (torch.float16, torch.bfloat16):  # as autocast does
            found = [tensor.to(x.dtype) for tensor in found]
        return functional.linear(x, *found)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        if (dtype := autocast_dtype(x.device)) and x.dtype != torch.float64:
            x = x.to(dtype)
        bias, parts = self._sharded[name]
        recording = torch.is_grad_enabled()
        servers = [server for server in self._servers if parts[server]]
        request = [name, x, recording, recording and x.requires_grad]
        number = self.ask("forward", dict.fromkeys(servers, request))
        layer_call = _LayerCall(number, {server: len(parts[server]) for server in servers})
        weakref.finalize(layer_call, self._unneeded.append, number)
        # Backward takes these three in reverse, so the servers work while this rank does.
        trainable = (self._state.local(n) for n in (name, bias) if n)
        token = _Scattered.apply(self, layer_call, x, *trainable)
        output: Tensor = _Gathered.apply(self, layer_call, token, self._own_part(name, x))
        return output

    def ask(self, kind: str, requests: Mapping[int, list[Any]]) -> int:
        """Sends a request, and gives its number. All servers hear of it, since all count them."""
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
    def forward(
        ctx: Any, shards: Shards, layer_call: _LayerCall, x: Tensor, *own: Tensor
    ) -> Tensor:
        ctx.shards, ctx.layer_call, ctx.count = shards, layer_call, len(own)
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        total = None
        if ctx.needs_input_grad[2]:
            for part in ctx.shards.answers(ctx.layer_call.backward_number, ctx.layer_call.widths):
                total = part if total is None else total + part
        return None, None, total, *[None] * ctx.count


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, shards: Shards, layer_call: _LayerCall, token: Tensor, own: Tensor
    ) -> Tensor:
        ctx.shards, ctx.layer_call, ctx.width = shards, layer_call, own.shape[-1]
        return torch.cat([own, *shards.answers(layer_call.number, layer_call.widths)], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        layer_call = ctx.layer_call
        own, *parts = gradient.split([ctx.width, *layer_call.widths.values()], -1)
        requests = {
            server: [layer_call.number, part]
            for server, part in zip(layer_call.widths, parts, strict=True)
        }
        layer_call.backward_number = ctx.shards.ask("backward", requests)
        return None, None, gradient.new_zeros(()), own
